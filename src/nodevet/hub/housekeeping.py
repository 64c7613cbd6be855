"""The hub's periodic work: it expires permits and runs, samples availability, indexes events and deletes old rows."""

import asyncio
import contextlib
import itertools
import logging
from functools import partial

import sqlalchemy as sa

from nodevet.errors import StoreError
from nodevet.hub import brake, idle_tests, measurements, ordered_tests, orders, status
from nodevet.hub.records import NODES, PERMITS
from nodevet.hub.report import downtime, index
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import HubStore, Transaction, tables
from nodevet.hub.storage.database import upsert
from nodevet.hub.storage.replica import REMOVALS_KEPT
from nodevet.hub.storage.state import to_json

SAMPLE_EVERY = 300  # seconds
AT_ONCE = 5000  # old events removed in one transaction
log = logging.getLogger(__name__)


async def run_housekeeping(store: HubStore, options: HubOptions) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_keep_present(store, options))
        group.create_task(_keep_history(store, options))


async def _keep_history(store: HubStore, options: HubOptions) -> None:
    """Indexes events for the report, and only then deletes old ones. After an upgrade, the first round is long."""
    await _update_index(store)
    while True:
        await asyncio.sleep(30)
        await _update_index(store)
        with contextlib.suppress(StoreError):  # also if a full disk has no room for the index
            await store.change(partial(downtime.drop_former_members, keep_for=options.history_for))
            while await store.change(partial(_prune, keep_for=options.history_for)) == AT_ONCE:
                await asyncio.sleep(0.1)


async def _update_index(store: HubStore) -> None:
    try:
        with contextlib.suppress(StoreError):
            await index.update_index(store)
    except Exception:  # not even a bug in the report may stop the hub
        log.exception("cannot index the history for the report")


async def _keep_present(store: HubStore, options: HubOptions) -> None:
    for tick in itertools.count(1):
        await asyncio.sleep(1)
        with contextlib.suppress(StoreError):
            if any(permit.expires <= store.now() for permit in store.view[PERMITS].values()):
                await store.change(_expire)
            if any(idle_tests.is_unused(each, store.now()) for each in store.view[idle_tests.TEST_PERMITS].values()):
                await store.change(idle_tests.end_unused)
            if any(run.until <= store.now() for run in store.view[ordered_tests.RUNS].values()):
                await store.change(ordered_tests.end_abandoned)
            if tick % max(1, min(30, int(options.measurements_for))) == 0:
                while await store.change(partial(measurements.drop_old, keep_for=options.measurements_for)):
                    await asyncio.sleep(0.1)
            if tick % 30 == 0:
                await store.change(_sample)


def _expire(tx: Transaction) -> None:
    for name in tx[PERMITS]:
        brake.end_permit_if_done(tx, name)


def _sample(tx: Transaction) -> None:
    counts = to_json(status.count_states(tx[NODES].copy().values()))
    slot = tx.now.timestamp() // SAMPLE_EVERY * SAMPLE_EVERY
    upsert(tx.connection, tables.samples, [{"time": slot, "counts": counts}])


def _prune(tx: Transaction, keep_for: float) -> int:
    orders.drop_expired(tx)
    now, run, records, events = tx.now.timestamp(), tx.connection.execute, tables.records, tables.events
    run(records.delete().where(records.c.data.is_(None), records.c.written < now - REMOVALS_KEPT))
    run(tables.samples.delete().where(tables.samples.c.time < now - keep_for))
    run(tables.tallies.delete().where(tables.tallies.c.day < (now - keep_for) // 86400))
    old = sa.select(events.c.seq).where(events.c.received < now - keep_for).limit(AT_ONCE)
    if deleted := run(events.delete().where(events.c.seq.in_(old))).rowcount:
        index.note_pruning(tx.connection, now - keep_for)
    return deleted
