"""Two hubs on PostgreSQL with 10,000 simulated agents and 100 events a second; one hub is killed."""

import asyncio
import os
import random
import sys
import time
from collections import Counter

import crowd
from harness import CHECKOUT, Figure
from hub import CORES, SIZES, credentials, gather, running, summary

BEFORE, AFTER = 10, 110  # seconds; the second is longer than it takes to call a dead hub's node silent


async def fail_over(keys, doomed, survivor):
    nodes, chance = await gather(max(SIZES), keys, doomed, survivor), random.Random(1)

    async def busy(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for node in chance.sample(nodes, 10):
                node.note("job", "")
            await asyncio.sleep(0.1)

    await busy(BEFORE)
    doomed.process.kill()
    began, traffic, failed = time.monotonic(), asyncio.create_task(busy(AFTER)), chance.sample(nodes, 200)
    for node in failed:
        node.fail()
    while (await summary(survivor)).counts["unhealthy"] < len(failed) and not traffic.done():
        await asyncio.sleep(0.5)
    caught_up = time.monotonic() - began
    await traffic
    await asyncio.sleep(5)
    events = await asyncio.to_thread(lambda: [*survivor.client.history()])
    stored, sent = (
        Counter((e.node, e.id) for e in events if e.id),
        Counter((n.name, e.id) for n in nodes for e in n.events),
    )
    return [
        Figure("nodes", len(nodes)),
        Figure("events", sent.total()),
        Figure("lost", (sent - stored).total(), at_most=0),
        Figure("doubled", (stored - sent).total(), at_most=0),
        Figure("nodes wrongly called silent", sum(event.code == "silent" for event in events), at_most=0),
        Figure("until 200 faults at the kill all show", caught_up, "s"),
    ]


def find_postgres():
    """The class that runs PostgreSQL for the tests, if it can run here."""
    if os.geteuid() or not (CHECKOUT / ".peers/postgresql.done").exists():
        print("  not measured: it needs root, and the PostgreSQL that tests/peers/install installs")
        return None
    sys.path.append(str(CHECKOUT / "tests"))
    from peers.postgres import Postgres

    return Postgres


def measure(installation):
    if not (start_postgres := find_postgres()):
        return
    keys = credentials(installation, max(SIZES))
    crowd.prepare()
    with start_postgres() as postgres:
        url = postgres.new_database()
        with running(installation, keys, url, CORES) as first, running(installation, keys, url, CORES) as second:
            yield from asyncio.run(fail_over(keys, first, second))
