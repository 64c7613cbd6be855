"""Faults and history in SQLite. Every method blocks, and any thread may call it."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from nodevet.agent import locks
from nodevet.agent.snapshot import Snapshot, decode_snapshot
from nodevet.errors import BadInput, NoAnswer, reason_of
from nodevet.model import Event

SCHEMA = 1
FILE = "state.db"
KEEP_AT_LEAST = 1000  # events, whatever their age: a clock that jumps ahead must not wipe the history
_CREATE = f"""
BEGIN;
CREATE TABLE state (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL);
CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL NOT NULL, json TEXT NOT NULL);
CREATE INDEX events_by_time ON events (time);
PRAGMA user_version = {SCHEMA};
COMMIT;
"""


class Corrupt(Exception):
    pass


class StoreError(NoAnswer):
    """The store can't be used for now; the text says why."""


class Store:
    def __init__(self, folder: Path, keep_for: float, keep_events: int) -> None:
        self.path = folder / FILE
        self.keep_for = keep_for
        self.keep_events = keep_events
        self.set_aside: list[Path] = []  # corrupt stores that nobody has been told of yet
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._lock: int | None = None
        self._mutex = threading.Lock()

    def load(self) -> tuple[Snapshot, int]:
        """What was stored, and the id of the last event. A full disk is no obstacle; saving will say so."""
        snapshot, last = Snapshot(), 0
        try:
            db = self._connect()
            for (text,) in db.execute("SELECT json FROM state"):
                snapshot = decode_snapshot(text)
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise Corrupt
            last = db.execute("SELECT max(id) FROM events").fetchone()[0] or 0
        except (sqlite3.Error, OSError, Corrupt, msgspec.DecodeError, UnicodeError) as error:
            if _is_corruption(error):
                self._set_aside()  # any faults that could still be read are kept
            elif not _is_full(error) or (self.path.exists() and self.path.stat().st_size):
                raise BadInput(f"cannot open the store {self.path}: {reason_of(error)}; see agent.state_dir") from None
        return snapshot, last

    def save(self, snapshot: bytes, events: Sequence[Event]) -> None:
        with self._mutex:
            try:
                try:
                    self._write(snapshot, events)
                except (sqlite3.Error, Corrupt) as error:
                    if not _is_corruption(error):
                        raise
                    self._set_aside()
                    self._write(snapshot, events)
            except (sqlite3.Error, OSError, BadInput, Corrupt) as error:
                self._disconnect()
                raise StoreError(reason_of(error)) from None

    def events(self, after: int, limit: int, since: float = 0, until: float = float("inf")) -> list[Event]:
        query = "SELECT json FROM events WHERE id > ? AND +time BETWEEN ? AND ? ORDER BY id LIMIT ?"
        with self._mutex:
            try:
                if not self.path.exists():
                    return []
                rows = self._connect().execute(query, (after, since, until, limit)).fetchall()
                return [msgspec.json.decode(text, type=Event) for (text,) in rows]
            except (sqlite3.Error, OSError, BadInput, Corrupt, msgspec.DecodeError) as error:
                if _is_full(error):  # it never got its tables
                    return []
                raise StoreError(reason_of(error)) from None

    def _write(self, snapshot: bytes, events: Sequence[Event]) -> None:
        rows = [(event.id, event.time.timestamp(), msgspec.json.encode(event).decode()) for event in events]
        with self._connect() as db:
            db.execute("REPLACE INTO state VALUES (1, ?)", (snapshot.decode(),))
            db.executemany("REPLACE INTO events VALUES (?, ?, ?)", rows)
            if events:
                last = events[-1].id
                old = db.execute("SELECT max(id) FROM events WHERE time < ?", (time.time() - self.keep_for,))
                aged = min(old.fetchone()[0] or 0, last - KEEP_AT_LEAST)
                db.execute("DELETE FROM events WHERE id <= ?", (max(aged, last - self.keep_events),))

    def _connect(self) -> sqlite3.Connection:
        if self._db and _inode(self.path) == self._inode:
            return self._db
        self._disconnect()  # the file may have been moved or deleted
        locks.make_folder(self.path.parent, 0o700)
        if self._lock is None:
            self._lock = locks.hold(self.path.with_name("state.lock"), f"the store in {self.path.parent}")
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))  # it holds raw evidence
        db = sqlite3.connect(self.path, timeout=1, check_same_thread=False)
        try:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA:
                raise BadInput(f"{self.path} was written by a newer nodevet (schema {version}); upgrade this one")
            # Not WAL, which can't even read without making files, as it must on a full disk.
            db.executescript("PRAGMA journal_mode = PERSIST; PRAGMA cache_size = -256;")
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not tables:
                db.executescript(_CREATE)
            elif version != SCHEMA or not {"state", "events"} <= tables:
                raise Corrupt("not a nodevet store")
        except BaseException:
            db.close()
            raise
        self._db, self._inode = db, _inode(self.path)
        return db

    def _set_aside(self) -> None:
        self._disconnect()
        aside = self.path.with_name(f"{FILE}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self.path}-journal", f"{aside}-journal")
        self.path.rename(aside)
        self.set_aside.append(aside)

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def close(self) -> None:
        if self._mutex.acquire(blocking=False):  # else a write is stuck, and the exit will do it
            self._disconnect()
            if self._lock is not None:
                os.close(self._lock)
            self._lock = None
            self._mutex.release()


def peek(folder: Path) -> Snapshot:
    """What is stored, for somebody who is not the agent. It changes nothing."""
    if not (path := folder.absolute() / FILE).exists() or not path.stat().st_size:
        return Snapshot()
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=2)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] > SCHEMA:
                raise StoreError(f"{path} was written by a newer nodevet")
            row = db.execute("SELECT json FROM state").fetchone()
        return decode_snapshot(row[0]) if row else Snapshot()
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise StoreError(f"{path}: {error}") from None


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_corruption(error: Exception) -> bool:
    undecodable = isinstance(error, sqlite3.OperationalError) and not _code(error)  # text that is not UTF-8
    damaged = _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return damaged or undecodable or isinstance(error, Corrupt | msgspec.DecodeError | UnicodeError)


def _is_full(error: Exception) -> bool:
    no_room = _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
    return no_room or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
