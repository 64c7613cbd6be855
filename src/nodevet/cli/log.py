"""The log of the agent and the hub. It goes to standard error, and never waits for whoever reads that."""

import atexit
import contextlib
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from typing import Any

from nodevet.runtime.threads import start_thread

MAX_QUEUED = 256 * 1024  # bytes
EXIT_WAIT = 1.0  # seconds that the last lines get


def start_log(debug: bool) -> None:
    """Starts logging. It replaces `sys.stderr`, so that a warning or a last error message can't block either."""
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    layout = f"{stamp}%(levelname)s %(message)s"
    if sys.stderr:  # else it is closed, and its number may go to any file
        writer = QueuedWriter(sys.stderr.fileno(), logging.Formatter(layout))
        sys.stderr = io.TextIOWrapper(writer, sys.stderr.encoding, "backslashreplace", line_buffering=True)
        atexit.register(writer.finish)
    logging.basicConfig(format=layout)
    logging.getLogger("nodevet").setLevel(logging.DEBUG if debug else logging.INFO)


class QueuedWriter(io.RawIOBase):
    """Hands lines to a thread that writes them. If too many wait, it drops the oldest, and later says how many."""

    name = "<stderr>"

    def __init__(self, descriptor: int, formatter: logging.Formatter) -> None:
        self._descriptor = descriptor
        self._formatter = formatter
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._dropped = 0
        self._rest = b""  # of the line that is being written
        self._rest_counts = 0  # the lines that are lost if that fails
        self._changed = threading.Condition()
        self._has_thread = False
        self._start_thread()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if sys.is_finalizing():  # the thread is frozen, and may hold the lock
            return len(data)
        with self._changed:
            self._lines.extend(bytes(data).splitlines(keepends=True))
            self._size += len(data)
            while self._size > MAX_QUEUED:
                self._size -= len(self._lines.popleft())
                self._dropped += 1
            self._start_thread()
            self._changed.notify_all()
            if not self._has_thread:
                self._write_what_fits()
        return len(data)

    def finish(self) -> None:
        """Waits a moment for the queue to empty."""
        with self._changed:
            if self._has_thread:
                self._changed.wait_for(lambda: not (self._lines or self._rest), EXIT_WAIT)
            else:
                self._write_what_fits()

    def _start_thread(self) -> None:
        if not self._has_thread:
            with contextlib.suppress(OSError):
                start_thread(self._write_for_ever)
                self._has_thread = True

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines or self._rest)
            self._write_some(timeout=None)

    def _write_what_fits(self) -> None:
        while (self._lines or self._rest) and self._write_some(timeout=0):
            pass

    def _write_some(self, timeout: int | None) -> bool:
        """Writes a piece of the next line. Returns False if there is no room for it."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        if not poll.poll(timeout):
            return False
        with self._changed:
            self._rest = self._rest or self._next_line()
        try:  # a pipe that has room at all takes this much without blocking
            self._rest = self._rest[os.write(self._descriptor, self._rest[: select.PIPE_BUF]) :]
        except BlockingIOError:
            return False
        except OSError:  # a full disk, or a reader that has gone
            with self._changed:
                self._dropped += self._rest_counts
                self._rest = b""
        return True

    def _next_line(self) -> bytes:
        """The next line, after a note of those that were dropped before it."""
        line = self._lines.popleft() if self._lines else b""
        self._size -= len(line)
        dropped, self._dropped = self._dropped, 0
        self._rest_counts = dropped + 1
        if not dropped:
            return line
        note = {"levelname": "WARNING", "msg": f"dropped {dropped} log lines, which standard error did not take"}
        return f"{self._formatter.format(logging.makeLogRecord(note))}\n".encode() + line
