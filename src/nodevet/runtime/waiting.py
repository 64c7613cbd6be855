"""Waiting for an event, but not for ever."""

import asyncio
import contextlib


async def set_or_after(event: asyncio.Event, seconds: float | None) -> None:
    """Not `asyncio.wait_for`, which before Python 3.12 can swallow a cancellation, and with it a SIGTERM."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
