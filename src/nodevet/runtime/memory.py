"""Gives memory that a process has freed back to the system."""

import asyncio
import ctypes
from collections.abc import Callable

SETTLE = 10.0  # seconds


def release_free_memory() -> None:
    """Returns the free pages inside the heap, which glibc would keep. Start-up leaves about 1 MiB of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


async def release_memory_after(next_change: Callable[[], asyncio.Event]) -> None:
    """Does so a while after each change, as a storm leaves several MiB. An idle process is never woken for it."""
    while True:
        await next_change().wait()
        await asyncio.sleep(SETTLE)
        release_free_memory()
