"""Blocking work that must hold up neither the event loop nor the agent's exit."""

import asyncio
import errno
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

RETRY = 0.5  # seconds between tries to start a thread
T = TypeVar("T")


def start_thread(work: Callable[[], object]) -> None:
    """Starts a thread, or raises `OSError`, as a failed fork does.

    It takes no signals: one that it swallowed would be lost to a job's guard, which waits for them.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, "cannot start a thread") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class ThreadPool:
    """Gives each piece of work a thread, and keeps one thread when idle, for a time when no new one can be started.

    Python would wait at exit for the threads of a `ThreadPoolExecutor`, even on a dead disk.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._queued = threading.Condition()
        self._threads = 0
        self._idle = 0

    def reserve(self, spare: int = 1) -> bool:
        """Starts threads for all queued work, and `spare` more. Returns whether that was possible."""
        with self._queued:
            while self._idle < len(self._queue) + spare:
                try:
                    start_thread(self._serve)
                except OSError:
                    return False
                self._threads += 1
                self._idle += 1
            return True

    def submit(self, work: Callable[[], T], *, or_here: bool = False) -> Future[T]:
        """Queues the work. With `or_here`, the caller does it at once if the pool can't get even one thread."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        with self._queued:
            if self.reserve() or self._threads or not or_here:
                self._queue.append((work, result))
                self._queued.notify()
                return result
        _run(work, result)
        return result

    def _serve(self) -> None:
        while True:
            with self._queued:
                self._queued.wait_for(lambda: self._queue)
                self._idle -= 1
                task = self._queue.popleft()
            _run(*task)
            del task  # an idle thread must not keep a large result alive
            with self._queued:
                if self._idle > len(self._queue):
                    self._threads -= 1
                    return
                self._idle += 1


def _run(work: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)


POOL = ThreadPool()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`. If no thread can be started, the work waits for one, so it is only slow."""
    loop, result = asyncio.get_running_loop(), POOL.submit(work)

    def find_thread() -> None:
        if not result.done() and not POOL.reserve(spare=0):
            loop.call_later(RETRY, find_thread)

    find_thread()
    return awaitable(result)


def awaitable(result: Future[T]) -> asyncio.Future[T]:
    """Wraps a thread's result for the event loop. An error that comes after its caller gave up is not logged."""
    future = asyncio.wrap_future(result)
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future
