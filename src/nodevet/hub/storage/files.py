"""Notices when SQLite's files are deleted, emptied or replaced, which SQLite itself does not."""

import contextlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from nodevet.api.folders import make_folder
from nodevet.errors import BadInput
from nodevet.runtime import locks


class _Stat(NamedTuple):
    inode: int = 0  # none, if there is no such file
    size: int = 0
    modified: int = 0


def _stat(path: Path) -> _Stat:
    try:
        info = path.stat()
    except FileNotFoundError:
        return _Stat()
    return _Stat(info.st_ino, info.st_size, info.st_mtime_ns)


class SqliteFiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._log = Path(f"{path}-wal")
        self._index = Path(f"{path}-shm")
        self._lock_file = Path(f"{path}.lock")
        self._lock: int | None = None
        self._known: dict[Path, _Stat] = {}  # as we last left them; empty while no connection is open

    def were_lost(self) -> bool:
        """Whether a hub has run here, and its database is gone. Ask before the first `lock`."""
        return os.path.lexists(self._lock_file) and not _stat(self._path).size

    def lock(self) -> None:
        """Makes the folder and takes the lock, unless we still have both."""
        if self._lock is not None and os.fstat(self._lock).st_ino == _stat(self._lock_file).inode:
            return
        self.unlock()
        make_folder(self._path.parent.parent, 0o755)
        make_folder(self._path.parent, 0o700)
        try:
            self._lock = locks.lock_file(self._lock_file, str(self._path))
        except BadInput:
            raise BadInput(f"another hub is using {self._path}; several hubs need PostgreSQL") from None

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def make_private(self, *_: object) -> None:
        """Keeps other users from the notes in the database. SQLite gives a new log the database's mode."""
        for path in (self._path, self._log, self._index):
            with contextlib.suppress(OSError):  # there may be no log yet, and some file systems have no modes
                path.chmod(0o600)

    def remember(self) -> None:
        """Notes the files as they are after our own writes."""
        if not self.damaged():
            self._known = {path: _stat(path) for path in (self._path, self._log, self._index)}

    def damaged(self) -> bool:
        """Whether a file that is open was removed, replaced or cut short. We never do that ourselves."""
        return any(map(self._damaged, self._known))

    def touched(self) -> bool:
        """Whether somebody else has written to the main file, perhaps to overwrite it."""
        return bool(self._known) and _stat(self._path) != self._known[self._path]

    def release(self, disconnect: Callable[[], None]) -> bool:
        """Closes the database without harm to the files that are there now. Returns whether its content is gone."""
        known, main = self._known, _stat(self._path)
        gone = bool(known) and known[self._path].size > 0 and (main.inode != known[self._path].inode or not main.size)
        if gone:
            for path in (self._log, self._index):  # the old log must not be played into another database
                if _stat(path).inode == known[path].inode:
                    path.unlink(missing_ok=True)
            if not main.size:
                self._path.unlink(missing_ok=True)
            disconnect()
        elif known and _stat(self._index).inode == known[self._index].inode and self._damaged(self._index):
            # Reading the mapped index would end us with SIGBUS. SQLite leaves it unread if the database has moved.
            moved = self._path.rename(f"{self._path}.closing")
            disconnect()
            moved.rename(self._path)
        else:
            disconnect()
        self._known = {}
        return gone

    def set_aside(self) -> Path:
        """Renames a corrupt database, and returns its new path. Call `release` first."""
        aside = Path(f"{self._path}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
        with contextlib.suppress(FileNotFoundError):
            self._log.rename(f"{aside}-wal")
        self._index.unlink(missing_ok=True)
        return self._path.rename(aside)

    def _damaged(self, path: Path) -> bool:
        now, known = _stat(path), self._known.get(path, _Stat())
        return bool(known.inode) and (now.inode != known.inode or now.size < known.size)
