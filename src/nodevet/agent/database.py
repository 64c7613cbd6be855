"""The store's SQLite file: its tables, and how it is read and written.

Each use opens the file afresh, as it may have been replaced, or have become writable again.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from nodevet.agent import bad_events
from nodevet.agent.snapshot import Snapshot, decode_snapshot
from nodevet.errors import BadInput
from nodevet.model import Event

SCHEMA = 2
KEEP_AT_LEAST = 1000  # events, whatever their age
SMALL_STEP = 3600.0  # seconds by which the clock may step ahead and be believed
_LAST_ID = 2**62  # a row beyond this is damaged, and would leave no ids for new events
_UPGRADE = (
    "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY, time REAL NOT NULL, json TEXT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS events_by_time ON events (time)",
    "CREATE TABLE IF NOT EXISTS clock (id INTEGER PRIMARY KEY CHECK (id = 1), time REAL NOT NULL)",
    f"PRAGMA user_version = {SCHEMA}",
)


class CorruptStore(Exception):
    """The file is not a whole store."""


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


@contextlib.contextmanager
def reading(path: Path, *, exact: bool = True) -> Iterator[sqlite3.Connection | None]:
    """Opens the file for reading. Gives None if there is no file, or it has no tables.

    A write that was cut short can't be undone on a read-only disk. With `exact`, it is undone in a copy.
    """
    with contextlib.ExitStack() as stack:
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            db = stack.enter_context(_connect(path))
        except FileNotFoundError:
            db = None
        except sqlite3.Error as error:
            if _code(error) not in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
                raise
            copy = _copy(path, stack) if exact else None
            db = stack.enter_context(_connect(copy) if copy else _connect(path, "immutable=1"))
        yield db if db and _schema(db, path) else None


def read_snapshot(db: sqlite3.Connection) -> Snapshot | None:
    row = db.execute("SELECT CAST(json AS BLOB) FROM state").fetchone()
    return decode_snapshot(row[0]) if row else None


def verify(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise CorruptStore


def last_id(db: sqlite3.Connection) -> int:
    return db.execute("SELECT max(id) FROM events WHERE id BETWEEN 1 AND ?", (_LAST_ID,)).fetchone()[0] or 0


def read_events(db: sqlite3.Connection, after: int, limit: int, since: float, until: float) -> list[Event]:
    query = """SELECT id, time, CAST(json AS BLOB) FROM events
        WHERE id > ? AND id <= ? AND (? OR +time BETWEEN ? AND ?) ORDER BY id LIMIT ?"""
    any_time = since <= 0 and until == float("inf")  # even a damaged one
    return [bad_events.decode_row(*row) for row in db.execute(query, (after, _LAST_ID, any_time, since, until, limit))]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file for one transaction, which also makes the tables or upgrades them."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))  # it holds raw evidence
    with _connect(path) as db:
        db.execute("BEGIN IMMEDIATE")
        if _schema(db, path) < SCHEMA:
            for statement in _UPGRADE:
                db.execute(statement)
        yield db
        db.execute("COMMIT")


def write(db: sqlite3.Connection, snapshot: bytes, events: Sequence[Event]) -> None:
    db.execute("REPLACE INTO state VALUES (1, ?)", (snapshot.decode(),))
    rows = ((e.id, e.time.timestamp(), msgspec.json.encode(e).decode()) for e in map(bad_events.make_sendable, events))
    db.executemany("REPLACE INTO events VALUES (?, ?, ?)", rows)


def read_measurements(db: sqlite3.Connection) -> dict[str, bytes]:
    """Each check's measurements, as JSON. Their table is made with the first of them."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'measurements'").fetchone():
        return {}
    return dict(db.execute("SELECT CAST(name AS TEXT), CAST(json AS BLOB) FROM measurements"))


def write_measurements(db: sqlite3.Connection, by_check: Mapping[str, bytes]) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS measurements (name TEXT PRIMARY KEY, json TEXT NOT NULL)")
    db.execute("DELETE FROM measurements")
    db.executemany("INSERT INTO measurements VALUES (?, ?)", ((name, data.decode()) for name, data in by_check.items()))


def advance_clock(db: sqlite3.Connection, elapsed: float) -> float:
    """Moves on the time by which events age, after `elapsed` seconds of running, and returns it.

    It follows the wall clock, but at no more than twice the real speed, so a clock that is far ahead ages nothing.
    """
    now = time.time()
    stored, newest, first = db.execute(
        """SELECT (SELECT time FROM clock), (SELECT max(time) FROM events WHERE time < ?1),
            (SELECT time FROM events WHERE +time < ?1 ORDER BY id LIMIT 1)""",
        (bad_events.LAST_TIME,),
    ).fetchone()
    before = max(stored if isinstance(stored, float) else min(newest or now, now), min(first or 0, now))
    believed = now if now <= before + 2 * elapsed + SMALL_STEP else before + 2 * elapsed
    db.execute("REPLACE INTO clock VALUES (1, ?)", (max(before, believed),))
    return float(believed)


def prune(db: sqlite3.Connection, last: int, before: float, keep_events: int) -> None:
    """Deletes the oldest events, up to the first that is not too old: later ones may be dated by a wrong clock."""
    young = db.execute("SELECT id FROM events WHERE +time >= ? ORDER BY id LIMIT 1", (before,)).fetchone()
    aged = min(young[0] - 1 if young else last, last - KEEP_AT_LEAST)
    db.execute("DELETE FROM events WHERE id <= ?", (max(aged, last - keep_events),))


def is_corruption(error: Exception) -> bool:
    undecodable = isinstance(error, sqlite3.OperationalError) and not _code(error)  # text that is not UTF-8
    damaged = _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return damaged or undecodable or isinstance(error, CorruptStore | msgspec.DecodeError | UnicodeError)


@contextlib.contextmanager
def _connect(path: Path, how: str = "mode=rw") -> Iterator[sqlite3.Connection]:
    # With mode=rw, SQLite still opens a read-only file, for reading.
    uri = f"{path.absolute().as_uri()}?{how}"
    with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=1, isolation_level=None)) as db:
        _schema(db, path)  # a newer release's file must not get our journal mode
        # Not WAL, which can't even read without making files. A journal that persists keeps its blocks.
        db.executescript("PRAGMA journal_mode = PERSIST; PRAGMA cache_size = -256; PRAGMA temp_store = MEMORY;")
        yield db


def _schema(db: sqlite3.Connection, path: Path) -> int:
    """The schema's version, or 0 if there are no tables yet."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA:
        raise BadInput(f"{path} was written by a newer nodevet (schema {version}); upgrade this one")
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if tables and (version < 1 or not {"state", "events"} <= tables):
        raise CorruptStore("not a nodevet store")
    return int(version) if tables else 0


def _copy(path: Path, stack: contextlib.ExitStack) -> Path | None:
    """Copies the file and its journal, for as long as `stack` lasts. None if there is no room for that."""
    import shutil
    import tempfile

    for place in ("/dev/shm", None):  # /tmp may be on the same disk
        with contextlib.suppress(OSError):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=place))
            for file in (path, journal_of(path)):
                shutil.copyfile(file, Path(folder, file.name))
            return Path(folder, path.name)
    return None


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
