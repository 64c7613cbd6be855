"""Blocking work that must hold up neither the event loop nor the agent's exit."""

import asyncio
import concurrent.futures
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], object]) -> None:
    """It takes no signals: one that it swallowed would be lost to a job's guard, which waits for them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, whose threads Python would wait for at exit, even on a dead disk."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    start_thread(run)
    return asyncio.wrap_future(result)
