"""The event loop's side of the storage: it queues changes, commits them in batches, and publishes the result."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from nodevet.errors import StoreError
from nodevet.hub.storage.database import Database
from nodevet.hub.storage.replica import CommitFlags, Replica, Step
from nodevet.hub.storage.state import Changes, Transaction, View
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

POLL_EVERY = 0.2  # seconds between reads of what other hubs did
MAX_BATCH = 500  # steps in one transaction
READERS = 4
STALL = 3.0  # seconds that a transaction may wait for the database
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass
class _QueuedStep:
    step: Step
    future: asyncio.Future[Any]
    wait_for_commit: bool

    def finish(self, result: object) -> None:
        if self.future.done():
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class HubStore:
    """The hub's state. Read it from `view`, and change it by giving `change` a function of a `Transaction`."""

    def __init__(self, database: Database, last_steps: Sequence[Step]) -> None:
        """`last_steps` end each transaction that writes."""
        self.database = database
        self.view = View()
        self.trouble = ""  # why the database can't be written, while that is so
        self.listeners: list[Callable[[Changes], None]] = []  # called after each commit, whichever hub made it
        self.first_steps: list[Step] = []  # they begin each transaction that writes
        self.pause: Callable[[], float] = lambda: 0  # seconds after a transaction, for more steps to queue up
        self._replica = Replica(database, self.view, self.first_steps, last_steps)
        self._queue: list[_QueuedStep] = []
        self._queued = asyncio.Event()
        self._readers = asyncio.Semaphore(READERS)
        self._stalled = False

    def now(self) -> datetime:
        """The time by the database's clock."""
        return datetime.now(UTC) + self._replica.clock_offset

    @property
    def history_lost(self) -> datetime | None:
        """When a hub last had to restore the database."""
        identity = self._replica.identity
        return datetime.fromtimestamp(identity.restored, UTC) if identity and identity.restored else None

    async def change(self, step: Callable[[Transaction], T], *, wait_for_commit: bool = True) -> T:
        """Runs `step` in a thread, and returns its result once that is committed and in the view.

        If `step` raises, it has changed nothing. Without `wait_for_commit`, a commit that hangs raises `StoreError`,
        though it may yet succeed.
        """
        if self._stalled:
            raise StoreError(self.trouble)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append(_QueuedStep(step, future, wait_for_commit))
        self._queued.set()
        return await future

    async def read(self, query: Callable[[sa.Connection], T]) -> T:
        """Runs a query in a thread, for what is not in the view, such as the history."""

        def run() -> T:
            with self.database.transaction() as connection:
                return query(connection)

        await self._readers.acquire()
        reading = in_thread(run)
        reading.add_done_callback(lambda _: self._readers.release())
        return await asyncio.shield(reading)

    async def load(self) -> None:
        """Migrates the database, and fills the view."""
        await in_thread(self.database.migrate)
        tx, _ = await in_thread(partial(self._replica.transact, [], CommitFlags(), probe=False))
        self._publish(tx)

    async def run(self) -> None:
        """Commits the queued steps and follows other hubs, until it is cancelled."""
        while True:
            if not self._queue and not self.trouble:
                self._queued.clear()
                await set_or_after(self._queued, POLL_EVERY if self.database.shared else None)
            batch = [queued for queued in self._queue[:MAX_BATCH] if not queued.future.done()]
            del self._queue[:MAX_BATCH]
            try:
                tx, results = await self._commit(batch)
            except StoreError as error:
                self._fail(batch, str(error))
                await asyncio.sleep(POLL_EVERY)
                continue
            self._publish(tx)
            for queued, result in zip(batch, results, strict=True):
                queued.finish(result)
            del tx, results, batch
            await asyncio.sleep(self.pause() if len(self._queue) < MAX_BATCH else 0)

    def notify_listeners(self, changes: Changes) -> None:
        for listener in list(self.listeners) if changes else ():
            listener(changes)

    async def _commit(self, batch: list[_QueuedStep]) -> tuple[Transaction, list[Any]]:
        """Runs one transaction. A locked or frozen database raises no error, so callers wait for only `STALL`."""
        flags, steps, waited = CommitFlags(), [queued.step for queued in batch], 0.0
        running = in_thread(partial(self._replica.transact, steps, flags, probe=bool(self.trouble)))
        while not running.done() and waited < STALL:
            used = time.process_time()
            await asyncio.wait([running], timeout=0.2)
            waited += max(0.02, 0.2 - (time.process_time() - used))  # when we are busy, the delay is our own
        try:
            if not running.done():
                flags.abandoned = True
                self._stalled = True
                failed = [queued for queued in batch if not (flags.committing and queued.wait_for_commit)]
                self._fail(failed + self._queue, self.database.no_answer)
            outcome = await running
        finally:
            self._stalled = False
        if self.trouble:
            log.info("%s is back", self.database.name)
        self.trouble = ""
        return outcome

    def _fail(self, batch: list[_QueuedStep], trouble: str) -> None:
        if not self.trouble:
            log.error("%s", trouble)
        self.trouble = trouble
        for queued in batch:
            queued.finish(StoreError(trouble))

    def _publish(self, tx: Transaction) -> None:
        changes = {table: changed for table, changed in tx.changes.items() if changed}
        self.view.apply(changes)
        for call in tx.after_commit:
            call()
        self.notify_listeners(changes)
