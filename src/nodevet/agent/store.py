"""Keeps faults and history in the state folder, and notices when they are lost. Calls block, in any thread."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from nodevet.agent import database, disk_reserve
from nodevet.agent.snapshot import Snapshot
from nodevet.api.folders import make_folder
from nodevet.errors import BadInput, StoreError, reason_of
from nodevet.model import Event
from nodevet.runtime import locks
from nodevet.runtime.threads import ThreadPool, start_thread

FILE = "state.db"
LOCK = "state.lock"
NEW = "state.new"  # exists from the first start until the first write, while an empty store is no loss
_ERRORS = (sqlite3.Error, OSError, BadInput, database.CorruptStore, msgspec.DecodeError, UnicodeError)
_THREADS = ThreadPool()  # of its own, as a hung mount may hold all of the others
T = TypeVar("T")


def in_store_thread(work: Callable[[], T]) -> Future[T]:
    """Runs a call to a store in a thread. If the agent never got a thread, the caller makes the call itself."""
    return _THREADS.submit(work, or_here=True)


class Store:
    """The database in one folder, which only one agent may use."""

    def __init__(self, folder: Path, keep_for: float, keep_events: int) -> None:
        self.path = folder / FILE
        self.keep_for = keep_for
        self.keep_events = keep_events
        self.losses: list[str] = []  # what became of earlier stores, until somebody has reported it
        self.on_reserve = False  # the disk is full, and the last write used room that was taken in advance
        self.before_close: Callable[[], None] | None = None
        self._has_state = False  # a state was written here, so it is a loss if there is none
        self._signature: tuple[int, ...] | None = None  # of the file, as we left it
        self._last_id = 0  # of the events that we have written
        self._aged_at = time.monotonic()
        self._lock: int | None = None
        self._mutex = threading.Lock()
        self.watched = False  # a thread notices changes of the file
        self._closed = threading.Event()

    def load(self) -> tuple[Snapshot, int]:
        """Reads the snapshot and the id of the last event. A full or read-only disk is no error until `save`."""
        folder = self.path.parent
        try:
            traces = self.path, database.journal_of(self.path), folder / LOCK
            self._has_state = any(map(os.path.lexists, traces)) and not (folder / NEW).exists()
            try:
                self._claim()
            except OSError as error:
                read_only = isinstance(error, PermissionError) and os.access(folder, os.R_OK | os.X_OK)
                if not read_only and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                    raise
            return self._inspect()
        except (sqlite3.Error, OSError) as error:
            raise BadInput(f"cannot open the store {self.path}: {reason_of(error)}; see agent.state_dir") from None

    def is_untouched(self) -> bool:
        """Whether the file is as we left it. It costs one `stat`."""
        return self._signature is not None and self._signature == _signature(self.path)

    def watch(self, every: float, on_change: Callable[[], object]) -> None:
        """Has a thread call `on_change` whenever the file is not as we left it, until the store is closed.

        A timer of the event loop would cost the idle agent many times as much. If no thread can be started, the next
        call tries again.
        """

        def look() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop is closed
                while not self._closed.wait(every):
                    if not self.is_untouched():
                        on_change()

        if not self.watched:
            with contextlib.suppress(OSError):
                start_thread(look)
                self.watched = True

    def save(self, snapshot: bytes, events: Sequence[Event]) -> None:
        """Writes the snapshot and the events, both or neither.

        If the store was lost, it writes nothing and raises `StoreError`, so that the next snapshot can report the loss.
        """
        with self._mutex:
            try:
                self._claim()
                if not self.is_untouched():
                    known = len(self.losses)
                    self._inspect()
                    if len(self.losses) > known:
                        raise StoreError(self.losses[-1])
                self._write(snapshot, events)
            except _ERRORS as error:
                if database.is_corruption(error):
                    self._set_aside()
                raise StoreError(reason_of(error)) from None

    def events(self, after: int, limit: int, since: float = 0, until: float = float("inf")) -> list[Event]:
        with self._mutex:
            try:
                with database.reading(self.path, exact=False) as db:
                    return database.read_events(db, after, limit, since, until) if db else []
            except _ERRORS as error:
                if not database.is_corruption(error):
                    raise StoreError(reason_of(error)) from None
                self._signature = None  # so that the next save inspects the file, and reports it
                return []

    def load_measurements(self) -> dict[str, bytes]:
        """Each check's measurements. If they can't be read there are none: they are no reason to stop the agent."""
        with self._mutex, contextlib.suppress(*_ERRORS), database.reading(self.path) as db:
            return database.read_measurements(db) if db else {}
        return {}

    def save_measurements(self, by_check: Mapping[str, bytes]) -> bool:
        """Returns whether they were written. Any trouble with the store is for `save` to find and report."""
        with self._mutex, contextlib.suppress(*_ERRORS):
            if self.is_untouched():
                with database.writing(self.path) as db:
                    database.write_measurements(db, by_check)
                self._signature = _signature(self.path)
                return True
        return False

    def close(self) -> None:
        self._closed.set()
        if last_write := self.before_close:
            self.before_close = None
            last_write()
        if self._mutex.acquire(blocking=False):  # else a write is stuck, and the exit will do it
            self._unlock()
            self._mutex.release()

    def _claim(self) -> None:
        """Makes the folder and takes its lock, and does so again if they were deleted."""
        folder = self.path.parent
        with contextlib.suppress(FileNotFoundError):
            if self._lock is not None and os.path.samestat(os.fstat(self._lock), os.stat(folder / LOCK)):
                return
        self._unlock()
        make_folder(folder, 0o700)
        if not self._has_state and not (folder / LOCK).exists():
            (folder / NEW).touch(0o600)
        self._lock = locks.lock_file(folder / LOCK, f"the store in {folder}")

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def _inspect(self) -> tuple[Snapshot, int]:
        """Reads and verifies the file, and notes a loss."""
        snapshot, last, signature = None, 0, _signature(self.path)
        try:
            with database.reading(self.path) as db:
                if db:
                    snapshot = database.read_snapshot(db)
                    database.verify(db)
                    last = database.last_id(db)
        except _ERRORS as error:
            if not database.is_corruption(error):
                raise
            self._set_aside()  # any faults that could still be read are kept
        else:
            if self._has_state and not snapshot:
                self.losses.append(f"the store {self.path} was {'emptied' if self.path.exists() else 'deleted'}")
            elif snapshot and last < self._last_id:
                self.losses.append(f"the store {self.path} was replaced by an older one")
            self._has_state = bool(snapshot)
            self._signature = signature
            self._last_id = last
        return snapshot or Snapshot(), last

    def _write(self, snapshot: bytes, events: Sequence[Event]) -> None:
        began = time.monotonic()
        with database.writing(self.path) as db:
            now = database.advance_clock(db, began - self._aged_at)
            database.write(db, snapshot, events)
            if events:
                database.prune(db, events[-1].id, now - self.keep_for, self.keep_events)
        self._has_state = True
        self._aged_at = began
        self._last_id = events[-1].id if events else self._last_id
        with contextlib.suppress(OSError):
            self.path.with_name(NEW).unlink()
        with contextlib.suppress(OSError):  # the state is stored all the same
            # The journal takes a copy of the state that is replaced.
            sizes = {database.journal_of(self.path): len(snapshot), self.path: self.path.stat().st_size}
            self.on_reserve = not disk_reserve.reserve(sizes)
        self._signature = _signature(self.path)

    def _set_aside(self) -> None:
        aside = self.path.with_name(f"{FILE}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
        had_state = self._has_state
        self._has_state = False
        self._signature = None
        try:
            with contextlib.suppress(FileNotFoundError):
                database.journal_of(self.path).rename(database.journal_of(aside))
            self.path.rename(aside)
        except OSError as error:  # the next save tries again
            if had_state:
                self.losses.append(f"the store {self.path} is corrupt, and cannot be set aside ({reason_of(error)})")
            return
        self.losses.append(f"the store was corrupt and is now {aside}")
        with contextlib.suppress(OSError):
            disk_reserve.release(aside)
            disk_reserve.release(database.journal_of(aside))


def peek(folder: Path) -> Snapshot:
    """Reads the snapshot for a process that is not the agent. It takes no lock and changes nothing."""
    path = folder.absolute() / FILE
    try:
        with database.reading(path) as db:
            return (database.read_snapshot(db) if db else None) or Snapshot()
    except BadInput as error:
        raise StoreError(str(error)) from None
    except _ERRORS as error:
        raise StoreError(f"{path}: {reason_of(error)}") from None


def _signature(path: Path) -> tuple[int, ...] | None:
    """What changes when anybody changes the file. None if it is missing or empty."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns) if stat.st_size else None
