"""What each added node costs on PostgreSQL: at its own hub, at another that holds a copy, and in the database.

Each figure is the difference between a fleet of 1,000 and one of 4,000, divided by the nodes that were added.
"""

import asyncio
import os
from types import SimpleNamespace

import crowd
import psycopg
from harness import Figure
from hub import CORES, added_node, credentials, gather, memory_mib, require_all_measured, running, summary
from hub_failover import find_postgres
from idle import cpu_seconds

SMALL, LARGE = map(int, os.environ.get("GROWTH", "1000,4000").split(","))
STEADY = 20  # seconds


async def connect_and_watch(numbers, keys, hubs, nodes):
    """Adds nodes to the first hub. Returns each process's CPU for that, and its steady CPU afterwards."""
    before = [*map(cpu_seconds, hubs)]
    nodes += await gather(numbers, keys, hubs[0])
    await asyncio.sleep(1)  # the other hub reads the database five times a second
    connected = [*map(cpu_seconds, hubs)]
    measuring = asyncio.create_task(crowd.keep_measuring(nodes))
    await asyncio.sleep(2)  # for the first norms, whose share of the time doesn't grow with the fleet
    began = [*map(cpu_seconds, hubs)]
    await asyncio.sleep(STEADY)
    ended = [*map(cpu_seconds, hubs)]
    measuring.cancel()
    return [
        SimpleNamespace(connect=b - a, cores=(d - c) / STEADY, mib=memory_mib(hub, "VmHWM"))
        for hub, a, b, c, d in zip(hubs, before, connected, began, ended, strict=True)
    ]


async def grow(installation, keys, url, processes):
    nodes, stages = [], []
    for numbers in (range(SMALL), range(SMALL, LARGE)):
        stage = SimpleNamespace(costs=await connect_and_watch(numbers, keys, processes, nodes))
        with psycopg.connect(url) as connection:
            stage.bytes = connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]
        await require_all_measured(processes[1], len(nodes))
        began = cpu_seconds(processes[1])
        await summary(processes[1])
        stage.status = cpu_seconds(processes[1]) - began
        with running(installation, keys, url, CORES) as restarted:
            stage.start = cpu_seconds(restarted)
        stages.append(stage)
    return stages


def measure(installation):
    if not (start_postgres := find_postgres()):
        return
    keys, added = credentials(installation, LARGE), LARGE - SMALL
    crowd.prepare()
    with start_postgres() as postgres:
        url = postgres.new_database()
        with running(installation, keys, url, CORES) as serving, running(installation, keys, url, CORES) as other:
            small, large = asyncio.run(grow(installation, keys, url, (serving, other, postgres)))
    grown = [
        ((b.mib - a.mib) / added, (b.cores - a.cores) / added, b.connect / added)
        for a, b in zip(small.costs, large.costs, strict=True)
    ]
    yield from added_node("a node that the hub serves", *grown[0])
    yield from added_node("a node that it holds a copy of", *grown[1])
    yield Figure("  CPU to load it when the hub starts", (large.start - small.start) / added * 1000, "ms")
    yield Figure("  CPU in each `fleet status`", (large.status - small.status) / added * 1e6, "µs")
    yield Figure("PostgreSQL: a node's present state", (large.bytes - small.bytes) / added / 1024, "KiB")
    yield Figure("  steady CPU", grown[2][1] * 1e6, "µs/s")
    yield Figure("  CPU to connect", grown[2][2] * 1000, "ms")
