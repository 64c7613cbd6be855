"""What each added node costs on PostgreSQL: at its own hub, at another that holds a copy, and in the database.

Each figure is the difference between no fleet and one of 4,000, divided by the nodes.
"""

import asyncio
import os
from types import SimpleNamespace

import crowd
import psycopg
from harness import Figure
from hub import CORES, added_node, credentials, gather, memory_mib, require_all_measured, running
from hub_failover import find_postgres
from idle import cpu_seconds

SIZE = int(os.environ.get("GROWTH", "4000"))
IDLE, STEADY = 10, 30  # seconds


def cpu_of(processes):
    return [cpu_seconds(each) for each in processes]


async def cores_of(processes, seconds):
    before = cpu_of(processes)
    await asyncio.sleep(seconds)
    return [(end - start) / seconds for start, end in zip(before, cpu_of(processes), strict=True)]


def measure_size(installation, keys, url):
    """The database's size, and the CPU for a hub's start."""
    with psycopg.connect(url) as connection:
        (size,) = connection.execute("SELECT pg_database_size(current_database())").fetchone()
    with running(installation, keys, url, CORES) as restarted:
        return SimpleNamespace(bytes=size, start=cpu_seconds(restarted))


async def grow(keys, processes):
    """Connects the fleet to the first hub. Returns what a node adds to each process: MiB, cores and CPU to connect."""
    idle = await cores_of(processes, IDLE)
    empty, before = [memory_mib(each, "VmRSS") for each in processes], cpu_of(processes)
    nodes = await gather(SIZE, keys, processes[0])
    await asyncio.sleep(1)  # the other hub reads the database several times a second
    connected = cpu_of(processes)
    measuring = asyncio.create_task(crowd.keep_measuring(nodes))
    busy = await cores_of(processes, STEADY)
    measuring.cancel()
    peak = [memory_mib(each, "VmHWM") for each in processes]
    await require_all_measured(processes[1], SIZE)
    pairs = (empty, peak), (idle, busy), (before, connected)
    return [[(end[n] - start[n]) / SIZE for start, end in pairs] for n in range(len(processes))]


def measure(installation):
    if not (start_postgres := find_postgres()):
        return
    keys = credentials(installation, SIZE)
    crowd.prepare()
    with start_postgres() as postgres:
        url = postgres.new_database()
        with running(installation, keys, url, CORES) as serving, running(installation, keys, url, CORES) as other:
            empty = measure_size(installation, keys, url)
            served, copied, stored = asyncio.run(grow(keys, (serving, other, postgres)))
            full = measure_size(installation, keys, url)
    yield from added_node("a node that the hub serves", *served)
    yield from added_node("a node that it holds a copy of", *copied)
    yield Figure("  CPU to load it when the hub starts", (full.start - empty.start) / SIZE * 1000, "ms")
    yield Figure("PostgreSQL: a node's present state", (full.bytes - empty.bytes) / SIZE / 1024, "KiB")
    yield Figure("  steady CPU", stored[1] * 1e6, "µs/s")
    yield Figure("  CPU to connect", stored[2] * 1000, "ms")
