"""Runs changes in turns, many to a commit, and follows what other hubs commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from nodevet.errors import StoreError
from nodevet.hub.storage import events, restoring, tables
from nodevet.hub.storage.database import Database, upsert
from nodevet.hub.storage.restoring import Identity
from nodevet.hub.storage.shelves import Changes, Shelf, Turn, View, to_json
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

FOLLOW_EVERY = 0.2  # seconds between looks at what other hubs did
REMOVALS_KEPT = 3600.0  # seconds; a hub that was away for half of that reads everything again
AT_ONCE = 500  # changes in one turn
READERS = 4
STALL = 3.0  # seconds that a turn may wait for the database
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass
class _Job:
    step: Callable[[Turn], Any]
    done: asyncio.Future[Any]
    wait_for_commit: bool


@dataclass
class _Progress:
    """Of one turn. Each side sets its own flag before it reads the other's, so no turn that was given up commits."""

    committing: bool = False
    given_up: bool = False


class HubStore:
    def __init__(self, database: Database, finish: Sequence[Callable[[Turn], None]]) -> None:
        """The steps of `finish` end each turn."""
        self.database = database
        self.view = View()
        self.trouble = ""
        self.listeners: list[Callable[[Changes], None]] = []  # told of each commit, whichever hub made it
        self.first_steps: list[Callable[[Turn], None]] = []  # they begin each turn
        self._finish = finish
        self._jobs: list[_Job] = []
        self._wanted = asyncio.Event()
        self._readers = asyncio.Semaphore(READERS)
        self._revision = 0
        self._caught_up = 0.0
        self._ahead = timedelta()
        self._identity: Identity | None = None
        self._seen = 0.0  # the database's time at our last look
        self._stalled = False

    def now(self) -> datetime:
        """By the database's clock."""
        return datetime.now(UTC) + self._ahead

    @property
    def history_lost(self) -> datetime | None:
        """When a hub last had to restore the database."""
        restored = self._identity.restored if self._identity else 0
        return datetime.fromtimestamp(restored, UTC) if restored else None

    async def change(self, step: Callable[[Turn], T], *, wait_for_commit: bool = True) -> T:
        """Returns once it is committed and in the view. `step` runs in a thread; if it raises, it changed nothing.

        Without `wait_for_commit`, a commit that hangs raises `StoreError` too, though it may yet succeed.
        """
        if self._stalled:
            raise StoreError(self.trouble)
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(step, done, wait_for_commit))
        self._wanted.set()
        return await done

    async def read(self, query: Callable[[sa.Connection], T]) -> T:
        def run() -> T:
            with self.database.transaction() as connection:
                return query(connection)

        await self._readers.acquire()
        reading = in_thread(run)
        reading.add_done_callback(lambda _: self._readers.release())
        return await asyncio.shield(reading)

    async def load(self) -> None:
        await in_thread(self.database.migrate)
        self._publish((await in_thread(partial(self._turn, [], _Progress())))[0])

    async def attend(self) -> None:
        while True:
            if not self._jobs and not self.trouble:
                self._wanted.clear()
                await set_or_after(self._wanted, FOLLOW_EVERY if self.database.shared else None)
            jobs, self._jobs = [job for job in self._jobs[:AT_ONCE] if not job.done.done()], self._jobs[AT_ONCE:]
            try:
                turn, results = await self._watched_turn(jobs)
            except StoreError as error:
                self._fail(jobs, str(error))
                await asyncio.sleep(FOLLOW_EVERY)
                continue
            self._publish(turn)
            for job, result in zip(jobs, results, strict=True):
                if not job.done.done():
                    job.done.set_exception(result) if isinstance(result, Exception) else job.done.set_result(result)
            await asyncio.sleep(0)

    def tell(self, changes: Changes) -> None:
        for listener in list(self.listeners) if changes else ():
            listener(changes)

    async def _watched_turn(self, jobs: list[_Job]) -> tuple[Turn, list[Any]]:
        """A database that is locked or frozen raises no error, so the wait for it has a limit."""
        progress, waited = _Progress(), 0.0
        running = in_thread(partial(self._turn, [job.step for job in jobs], progress))
        while not running.done() and waited < STALL:
            used = time.process_time()
            await asyncio.wait([running], timeout=0.2)
            waited += max(0.02, 0.2 - (time.process_time() - used))  # when we are busy, the delay is our own
        try:
            if not running.done():
                progress.given_up = self._stalled = True
                failed = [job for job in jobs if not (progress.committing and job.wait_for_commit)]
                self._fail(failed + self._jobs, self._no_answer())
            outcome = await running
        finally:
            self._stalled = False
        if self.trouble:
            log.info("%s is back", self.database.name)
        self.trouble = ""
        return outcome

    def _no_answer(self) -> str:
        return f"cannot use {self.database.name}: it is locked, or does not answer"

    def _fail(self, jobs: list[_Job], trouble: str) -> None:
        if not self.trouble:
            log.error("%s", trouble)
        self.trouble = trouble
        for job in jobs:
            if not job.done.done():
                job.done.set_exception(StoreError(trouble))

    def _publish(self, turn: Turn) -> None:
        self.view.take(changes := {shelf: changed for shelf, changed in turn.changes.items() if changed})
        for call in turn.after_commit:
            call()
        self.tell(changes)

    def _turn(self, steps: list[Callable[[Turn], Any]], progress: _Progress) -> tuple[Turn, list[Any]]:
        # A database that can be read may still be full or read-only, so only a write ends the trouble.
        database, must_write = self.database, bool(self.trouble) or self.database.lost
        writes, latest = must_write or bool(steps), sa.select(tables.fleet.c.revision)
        with database.writing() as connection:
            revision = connection.execute(latest.with_for_update() if writes else latest).scalar_one()
            now = datetime.fromtimestamp(database.clock(connection), UTC)
            self._ahead = now - datetime.now(UTC)
            identity = stored = restoring.read_identity(connection)
            restored = False
            if not (is_newer := self._damage(stored, revision)):
                news, revision = self._news(connection, revision, afresh=stored != self._identity)
            elif not writes:
                return Turn(self.view, {}, connection, now), []  # the next write mends it
            else:
                lost, revision = self._is_lost(stored, revision), max(revision, self._revision) + 1
                news, written = restoring.restore(connection, self.view, is_newer, revision, now.timestamp())
                if restored := lost or bool(database.suspect and written):
                    marks = {"restored_from": self._revision, "restored_as": revision}
                    identity = replace(self._identity or Identity(), restored=now.timestamp(), **marks)
            turn, results = Turn(self.view, news, connection, now), []
            if writes:
                turn.restored = restored
                self._run(self.first_steps, turn)
                results = [_attempt(step, turn) for step in steps]
                self._run(self._finish, turn)
                revision = self._write(turn, revision)
                if (identity := identity or Identity()) != stored or must_write:
                    restoring.write_identity(connection, identity, now.timestamp())
            progress.committing = True
            if progress.given_up:
                raise StoreError(self._no_answer())
        database.lost = database.suspect = False
        self._identity, self._seen = identity, now.timestamp()
        self._revision, self._caught_up = revision, time.monotonic()
        return turn, results

    def _run(self, steps: Sequence[Callable[[Turn], None]], turn: Turn) -> None:
        for step in steps:
            if isinstance(error := _attempt(step, turn), Exception):
                log.error("a step of the hub failed, and was undone", exc_info=error)

    def _is_lost(self, stored: Identity | None, revision: int) -> bool:
        """Whether the database is emptied, older or another one, and no other hub has restored it."""
        if self._restored_by_another(stored):
            return False
        foreign = self._identity is not None and (not stored or stored.id != self._identity.id)
        return foreign or revision < self._revision or self.database.lost

    def _restored_by_another(self, stored: Identity | None) -> bool:
        return bool(stored and stored != self._identity and stored.restored > self._seen)

    def _damage(self, stored: Identity | None, revision: int) -> Callable[[sa.Row[Any]], bool] | None:
        """If the database may lack what we hold: a test for its records that are nonetheless newer than ours."""
        if self._is_lost(stored, revision):
            return lambda row: row.written > self._seen and row.name not in self.view[Shelf.ALL[row.shelf]]
        if self.database.suspect:
            return lambda row: row.revision > self._revision
        ours = stored and self._identity and stored.id == self._identity.id
        if stored and ours and self._restored_by_another(stored) and stored.restored_from < self._revision:
            return lambda row: row.revision > stored.restored_as  # that hub had yet to see our last changes
        return None

    def _news(self, connection: sa.Connection, revision: int, afresh: bool) -> tuple[Changes, int]:
        if revision == self._revision and not afresh:
            return {}, revision
        afresh |= time.monotonic() - self._caught_up > REMOVALS_KEPT / 2
        news: Changes = {shelf: dict.fromkeys(self.view[shelf]) for shelf in Shelf.ALL.values()} if afresh else {}
        newer = tables.records.select().where(tables.records.c.revision > (0 if afresh else self._revision))
        for row in connection.execute(newer):
            revision = max(revision, row.revision)
            if shelf := Shelf.ALL.get(row.shelf):  # else it is a newer hub's
                try:
                    news.setdefault(shelf, {})[row.name] = row.data and shelf.decode(row.data)
                except msgspec.DecodeError as error:
                    log.error("cannot read the record %s of %s: %s", row.name, row.shelf, error)
        return news, revision

    def _write(self, turn: Turn, revision: int) -> int:
        stamp = {"revision": revision + 1, "written": turn.now.timestamp()}
        rows = [
            {"shelf": shelf.name, "name": name, "data": None if value is None else to_json(value), **stamp}
            for shelf, name, value in turn.written()
        ]
        for deletion in turn.deletions:
            turn.connection.execute(deletion)
        events.insert(turn.connection, turn.events)
        if not rows:
            return revision
        upsert(turn.connection, tables.records, rows)
        turn.connection.execute(tables.fleet.update().values(revision=revision + 1))
        return revision + 1


def _attempt(step: Callable[[Turn], Any], turn: Turn) -> Any:
    mark = turn.mark()
    try:
        return step(turn)
    except sa.exc.SQLAlchemyError:
        raise
    except Exception as error:
        turn.go_back(mark)
        return error
