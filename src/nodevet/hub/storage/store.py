"""Runs changes in turns, many to a commit, and follows what other hubs commit."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from nodevet.agent.store import StoreError
from nodevet.host.threads import in_thread
from nodevet.host.waiting import set_or_after
from nodevet.hub.storage import tables
from nodevet.hub.storage.database import Database, upsert
from nodevet.hub.storage.shelves import Changes, Shelf, Turn, View

FOLLOW_EVERY = 0.2  # seconds between looks at what other hubs did
REMOVALS_KEPT = 3600.0  # seconds; a hub that was away for half of that reads everything again
AT_ONCE = 500  # changes in one turn
READERS = 4
T = TypeVar("T")
_Job = tuple[Callable[[Turn], Any], asyncio.Future[Any]]
log = logging.getLogger(__name__)


class Store:
    def __init__(self, database: Database, finish: Sequence[Callable[[Turn], None]]) -> None:
        """The steps of `finish` end each turn."""
        self.database = database
        self.view = View()
        self.trouble = ""
        self.listeners: list[Callable[[Changes], None]] = []  # told of each commit, whichever hub made it
        self._finish = finish
        self._jobs: list[_Job] = []
        self._wanted = asyncio.Event()
        self._readers = asyncio.Semaphore(READERS)
        self._revision = 0
        self._caught_up = 0.0
        self._ahead = timedelta()

    def now(self) -> datetime:
        """By the database's clock."""
        return datetime.now(UTC) + self._ahead

    async def change(self, step: Callable[[Turn], T]) -> T:
        """Returns once it is committed and in the view. `step` runs in a thread; if it raises, it changed nothing."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.append((step, done))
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
        self.view.take((await in_thread(partial(self._turn, [])))[0])

    async def attend(self) -> None:
        while True:
            if not self._jobs:
                self._wanted.clear()
                await set_or_after(self._wanted, FOLLOW_EVERY if self.database.shared else None)
            jobs, self._jobs = [job for job in self._jobs[:AT_ONCE] if not job[1].done()], self._jobs[AT_ONCE:]
            try:
                changes, results = await in_thread(partial(self._turn, [step for step, _ in jobs]))
            except StoreError as error:
                changes, results = {}, [StoreError(str(error)) for _ in jobs]
                if not self.trouble:
                    log.error("%s", error)
                self.trouble = str(error)
            else:
                if self.trouble:
                    log.info("%s is back", self.database.name)
                self.trouble = ""
            self._publish({shelf: changed for shelf, changed in changes.items() if changed})
            for (_, done), result in zip(jobs, results, strict=True):
                if not done.done():
                    done.set_exception(result) if isinstance(result, Exception) else done.set_result(result)
            await asyncio.sleep(FOLLOW_EVERY if self.trouble else 0)

    def _publish(self, changes: Changes) -> None:
        self.view.take(changes)
        for listener in list(self.listeners) if changes else ():
            listener(changes)

    def _turn(self, steps: list[Callable[[Turn], Any]]) -> tuple[Changes, list[Any]]:
        latest = sa.select(tables.fleet.c.revision)
        with self.database.transaction() as connection:
            revision = connection.execute(latest.with_for_update() if steps else latest).scalar_one()
            now = datetime.fromtimestamp(self.database.clock(connection), UTC)
            self._ahead = now - datetime.now(UTC)
            news, revision = self._news(connection, revision)
            turn = Turn(self.view, news, connection, now)
            results = [_attempt(step, turn) for step in steps]
            if steps:
                for step in self._finish:
                    if isinstance(error := _attempt(step, turn), Exception):
                        log.error("a step of the hub failed, and was undone", exc_info=error)
                revision = self._write(turn, revision)
        self._revision, self._caught_up = revision, time.monotonic()
        return turn.changes, results

    def _news(self, connection: sa.Connection, revision: int) -> tuple[Changes, int]:
        # A revision that went back is a database that was restored.
        afresh = revision < self._revision or time.monotonic() - self._caught_up > REMOVALS_KEPT / 2
        if revision == self._revision:
            return {}, revision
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
            {"shelf": shelf.name, "name": name, "data": None if value is None else _json(value), **stamp}
            for shelf, name, value in turn.written()
        ]
        if turn.events:
            turn.connection.execute(tables.events.insert(), turn.events)
        if not rows:
            return revision
        upsert(turn.connection, tables.records, rows)
        turn.connection.execute(tables.fleet.update().values(revision=revision + 1))
        return revision + 1


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _attempt(step: Callable[[Turn], Any], turn: Turn) -> Any:
    mark = turn.mark()
    try:
        return step(turn)
    except sa.exc.SQLAlchemyError:
        raise
    except Exception as error:
        turn.go_back(mark)
        return error
