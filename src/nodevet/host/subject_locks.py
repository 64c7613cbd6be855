"""Keeps children that are stuck on one subject from piling up."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from nodevet.runtime.children import DYING, Child, Hung

if TYPE_CHECKING:
    from nodevet.host.probe_pool import SubjectQueue


class SubjectLocks:
    """Lets one child at a time work on a subject, so that stuck ones can't pile up."""

    def __init__(self) -> None:
        self.probed: dict[str, SubjectQueue] = {}  # the same for probes, whose child works on many subjects
        self._locks: dict[str, asyncio.Lock] = {}
        self._users: Counter[str] = Counter()
        self._began: dict[str, float] = {}
        self._stuck: dict[str, tuple[Child, float]] = {}  # with the time when it took the lock

    @contextlib.asynccontextmanager
    async def take(self, subject: str, deadline: float) -> AsyncIterator[None]:
        """Holds a subject's lock. Raises `Hung` at the deadline, or if an abandoned child outlasts the time allowed."""
        loop = asyncio.get_running_loop()
        allowed = deadline - loop.time()
        self._users[subject] += 1
        try:
            async with asyncio.timeout_at(deadline), self._locks.setdefault(subject, asyncio.Lock()):
                if subject in self._stuck:
                    stuck, began = self._stuck[subject]
                    await asyncio.wait([stuck.status], timeout=max(began + allowed - loop.time(), DYING))
                    if not stuck.status.done():
                        raise still_stuck(stuck.pid)
                self._began[subject] = loop.time()
                yield
        except TimeoutError:
            if loop.time() < deadline - 0.01:
                raise  # the child's own ETIMEDOUT
            raise Hung("") from None
        finally:
            self._users[subject] -= 1
            if not self._users[subject]:
                del self._users[subject], self._locks[subject]
                self._began.pop(subject, None)

    @property
    def exits(self) -> list[asyncio.Future[int]]:
        """For each abandoned child, a future that is done once it has ended."""
        return [child.status for child, _ in self._stuck.values()]

    def abandon(self, subject: str, child: Child) -> None:
        """Kills a child. If the lock is not held, all of the child's life counts as time that the subject took."""
        child.close()
        if not child.status.done():
            self._stuck[subject] = child, self._began.get(subject, child.started)
            child.status.add_done_callback(lambda _: self._stuck.pop(subject, None))


def still_stuck(pid: int) -> Hung:
    return Hung(f"process {pid} is still stuck there")
