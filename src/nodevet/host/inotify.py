"""Waits for a file to be written to or replaced, without polling."""

import contextlib
import ctypes
import os
import select

from nodevet.runtime.children import readable

_MODIFY, _MOVED_TO, _CREATE = 0x2, 0x80, 0x100
_libc = ctypes.CDLL(None, use_errno=True)


class FileWatch:
    def __init__(self, path: str) -> None:
        self._path = path
        self._watches: list[int] = []
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    async def wait_for_data(self) -> None:
        # The watch on a file that was rotated away stays: its writer may not have noticed yet.
        wanted = (self._path, _MODIFY), (os.path.dirname(self._path), _CREATE | _MOVED_TO)
        watches = [_libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask) for path, mask in wanted]
        known, self._watches = self._watches, watches
        if watches == known:  # else it may have been written to before we watched
            await readable(self._descriptor)
        with contextlib.suppress(BlockingIOError):
            os.read(self._descriptor, 65536)

    def has_unread(self) -> bool:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        os.close(self._descriptor)
