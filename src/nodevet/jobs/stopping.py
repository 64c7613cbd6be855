"""A signal to a worker's wrapper ends the worker gently."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


async def until_told_to_stop(job: Coroutine[Any, Any, int]) -> int:
    """The exit status, which is 0 after a signal."""
    work = asyncio.create_task(job)

    def end() -> None:
        if not work.cancelling():  # a second would cut the stop short
            work.cancel()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, end)
    await asyncio.wait([work])
    return 0 if work.cancelled() else work.result()
