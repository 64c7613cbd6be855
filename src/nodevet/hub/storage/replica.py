"""Keeps one hub's view and the database in step. All of this blocks, and runs in one thread at a time."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from nodevet.api.fleet import NodeEvent, skipped_event
from nodevet.errors import StoreError
from nodevet.hub.storage import restoring, tables
from nodevet.hub.storage.database import Database, upsert
from nodevet.hub.storage.restoring import Identity
from nodevet.hub.storage.state import Changes, RecordTable, Transaction, View, to_json

REMOVALS_KEPT = 3600.0  # seconds; a hub that was away for half of that reads everything again
ROWS_AT_ONCE = 500  # when everything is read; the rows take more memory than the records made of them
Step = Callable[[Transaction], Any]
RowTest = Callable[[sa.Row[Any]], bool]
log = logging.getLogger(__name__)
# Errors about a row. A full, locked or absent database raises others, and then the whole transaction must fail.
_REFUSALS = sa.exc.DataError, sa.exc.IntegrityError, sa.exc.ProgrammingError, UnicodeError


@dataclass
class CommitFlags:
    """Lets the event loop abandon a transaction that runs in a thread.

    Each side sets its own flag before it reads the other's, so a transaction that was abandoned never commits.
    """

    committing: bool = False
    abandoned: bool = False


class Replica:
    """Tracks which revision of which database the view is a copy of, and runs each transaction from there."""

    def __init__(self, database: Database, view: View, first_steps: Sequence[Step], last_steps: Sequence[Step]) -> None:
        self.identity: Identity | None = None
        self.clock_offset = timedelta()  # of the database's clock from ours
        self._database = database
        self._view = view
        self._first_steps = first_steps
        self._last_steps = last_steps
        self._revision = 0
        self._synced_at = 0.0  # by the database's clock
        self._synced_monotonic = 0.0

    def transact(self, steps: Sequence[Step], flags: CommitFlags, *, probe: bool) -> tuple[Transaction, list[Any]]:
        """Catches up with the database, runs the steps and commits. Returns each step's result or exception.

        Without steps it only reads. With `probe` it always writes, to show that the database is not full or read-only.
        """
        database = self._database
        probe = probe or database.lost
        writes = probe or bool(steps)
        latest = sa.select(tables.fleet.c.revision)
        with database.writing() as connection:
            revision = connection.execute(latest.with_for_update() if writes else latest).scalar_one()
            now = datetime.fromtimestamp(database.clock(connection), UTC)
            self.clock_offset = now - datetime.now(UTC)
            identity = stored = restoring.read_identity(connection)
            if not (is_newer := self._find_damage(stored, revision)):
                tx, revision = self._catch_up(connection, now, revision, afresh=stored != self.identity)
            elif writes:
                tx, revision, identity = self._restore(connection, now, revision, stored, is_newer)
            else:
                return Transaction(self._view, {}, connection, now), []  # the next write restores it
            results = []
            if writes:
                results = self._run_steps(tx, steps)
                revision = self._write(tx, revision)
                identity = identity or Identity()
                if probe or identity != stored:
                    restoring.write_identity(connection, identity, now.timestamp())
            flags.committing = True
            if flags.abandoned:
                raise StoreError(database.no_answer)
        database.lost = False
        database.suspect = False
        self.identity = identity
        self._revision = revision
        self._synced_at = now.timestamp()
        self._synced_monotonic = time.monotonic()
        return tx, results

    def _catch_up(
        self, connection: sa.Connection, now: datetime, revision: int, afresh: bool
    ) -> tuple[Transaction, int]:
        """Begins with what other hubs have committed since our revision. Also returns the revision that is reached."""
        incoming: Changes = {}
        if afresh or revision != self._revision:
            if afresh := afresh or time.monotonic() - self._synced_monotonic > REMOVALS_KEPT / 2:
                incoming = {table: dict.fromkeys(self._view[table]) for table in RecordTable.ALL.values()}
            newer = tables.records.select().where(tables.records.c.revision > (0 if afresh else self._revision))
            for row in connection.execute(newer.execution_options(yield_per=ROWS_AT_ONCE) if afresh else newer):
                revision = max(revision, row.revision)
                if table := RecordTable.ALL.get(row.shelf):  # else it is a newer hub's
                    try:
                        incoming.setdefault(table, {})[row.name] = row.data and table.decode(row.data)
                    except msgspec.DecodeError as error:
                        log.error("cannot read the record %s of %s: %s", row.name, row.shelf, error)
        return Transaction(self._view, incoming, connection, now), revision

    def _restore(
        self, connection: sa.Connection, now: datetime, revision: int, stored: Identity | None, is_newer: RowTest
    ) -> tuple[Transaction, int, Identity | None]:
        """Begins by writing the view back to a damaged database. Also returns the new revision and identity."""
        lost = self._is_lost(stored, revision)
        revision = max(revision, self._revision) + 1
        incoming, written = restoring.restore(connection, self._view, is_newer, revision, now.timestamp())
        tx = Transaction(self._view, incoming, connection, now)
        tx.restored = lost or bool(self._database.suspect and written)
        if not tx.restored:
            return tx, revision, stored
        ours = self.identity or Identity()
        return tx, revision, replace(ours, restored=now.timestamp(), restored_from=self._revision, restored_as=revision)

    def _find_damage(self, stored: Identity | None, revision: int) -> RowTest | None:
        """Returns None if the database has all that the view has; else a test for its rows that are newer than ours."""
        if self._is_lost(stored, revision):
            return lambda row: row.written > self._synced_at and row.name not in self._view[RecordTable.ALL[row.shelf]]
        if self._database.suspect:
            return lambda row: row.revision > self._revision
        ours = stored and self.identity and stored.id == self.identity.id
        if stored and ours and self._restored_by_another(stored) and stored.restored_from < self._revision:
            return lambda row: row.revision > stored.restored_as  # that hub had yet to see our last changes
        return None

    def _is_lost(self, stored: Identity | None, revision: int) -> bool:
        """Whether the database is emptied, older or another one, and no other hub has restored it."""
        if self._restored_by_another(stored):
            return False
        foreign = self.identity is not None and (not stored or stored.id != self.identity.id)
        return foreign or revision < self._revision or self._database.lost

    def _restored_by_another(self, stored: Identity | None) -> bool:
        return bool(stored and stored != self.identity and stored.restored > self._synced_at)

    def _run_steps(self, tx: Transaction, steps: Sequence[Step]) -> list[Any]:
        first = [tx.attempt(step) for step in self._first_steps]
        results = [tx.attempt(step) for step in steps]
        for result in first + [tx.attempt(step) for step in self._last_steps]:
            if isinstance(result, Exception):  # no caller waits for these steps
                log.error("a step of the hub failed, and was undone", exc_info=result)
        return results

    def _write(self, tx: Transaction, revision: int) -> int:
        """Writes the transaction's events and records. Returns the revision after it."""
        stamp = {"revision": revision + 1, "written": tx.now.timestamp()}
        rows = [
            {"shelf": table.name, "name": name, "data": None if value is None else to_json(value), **stamp}
            for table, name, value in tx.own_changes()
        ]
        for deletion in tx.deletions:
            tx.connection.execute(deletion)
        _insert_events(tx.connection, tx.events)
        if not rows:
            return revision
        upsert(tx.connection, tables.records, rows)
        tx.connection.execute(tables.fleet.update().values(revision=revision + 1))
        return revision + 1


def _insert_events(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    """Writes events, so that one which the database refuses holds up no other."""
    if rows and not _try_to_insert(connection, rows):
        for row in rows:
            if not _try_to_insert(connection, [row]):
                connection.execute(tables.events.insert(), _in_place_of(row))


def _try_to_insert(connection: sa.Connection, rows: list[dict[str, Any]]) -> bool:
    savepoint = connection.begin_nested()
    try:
        connection.execute(tables.events.insert(), rows)
    except _REFUSALS:
        savepoint.rollback()
        return False
    savepoint.commit()
    return True


def _in_place_of(row: dict[str, Any]) -> dict[str, Any]:
    number = msgspec.json.decode(row["data"])["id"]
    event = skipped_event(number, datetime.fromtimestamp(row["time"], UTC), "the hub's database refused it")
    data = to_json(NodeEvent(node=row["node"], **msgspec.structs.asdict(event)))
    return row | {"type": event.type.value, "code": event.code, "data": data}
