"""The kernel's own log device, which gives one record for each read and never blocks."""

import os
import stat
from collections.abc import Iterator

from nodevet.runtime.children import readable

DEVICE = os.makedev(1, 11)


def is_kmsg(mode: int, device: int) -> bool:
    """Whether a file is the kernel's log. In some containers /dev/kmsg leads to the console, or to /dev/null."""
    return stat.S_ISCHR(mode) and device == DEVICE


class Kmsg:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def open(cls, path: str) -> "Kmsg":
        return cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def records(self) -> Iterator[bytes]:
        while True:
            try:
                if not (record := os.read(self._descriptor, 16384)):
                    return
            except BlockingIOError:
                return
            except BrokenPipeError:  # overwritten before we read it; the next sequence number shows that
                continue
            yield record

    async def wait_for_data(self) -> None:
        await readable(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
