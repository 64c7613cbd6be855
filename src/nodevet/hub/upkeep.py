"""What falls due with time: permits expire, availability is sampled, and old rows go."""

import asyncio
import contextlib
import itertools
from functools import partial

import msgspec
import sqlalchemy as sa

from nodevet.errors import StoreError
from nodevet.hub import brake, orders, status
from nodevet.hub.options import HubOptions
from nodevet.hub.records import NODES, PERMITS
from nodevet.hub.storage import HubStore, Turn, tables
from nodevet.hub.storage.database import upsert
from nodevet.hub.storage.store import REMOVALS_KEPT

SAMPLE_EVERY = 300  # seconds
AT_ONCE = 5000  # old events removed in one turn


async def attend(store: HubStore, options: HubOptions) -> None:
    for tick in itertools.count(1):
        await asyncio.sleep(1)
        with contextlib.suppress(StoreError):
            if any(permit.expires <= store.now() for permit in store.view[PERMITS].values()):
                await store.change(_expire)
            if tick % 30 == 0:
                await store.change(_sample)
                while await store.change(partial(_prune, keep_for=options.history_for)) == AT_ONCE:
                    await asyncio.sleep(0.1)


def _expire(turn: Turn) -> None:
    for name in turn[PERMITS]:
        brake.take_back(turn, name)


def _sample(turn: Turn) -> None:
    counts = msgspec.json.encode(status.counts(turn[NODES].copy().values())).decode()
    slot = turn.now.timestamp() // SAMPLE_EVERY * SAMPLE_EVERY
    upsert(turn.connection, tables.samples, [{"time": slot, "counts": counts}])


def _prune(turn: Turn, keep_for: float) -> int:
    orders.tidy(turn)
    now, run, records, events = turn.now.timestamp(), turn.connection.execute, tables.records, tables.events
    run(records.delete().where(records.c.data.is_(None), records.c.written < now - REMOVALS_KEPT))
    run(tables.samples.delete().where(tables.samples.c.time < now - keep_for))
    run(tables.tallies.delete().where(tables.tallies.c.day < (now - keep_for) // 86400))
    old = sa.select(events.c.seq).where(events.c.received < now - keep_for).limit(AT_ONCE)
    return run(events.delete().where(events.c.seq.in_(old))).rowcount
