"""Hands probes out to the probe children, under deadlines.

One child serves everything, a call at a time. Calls that have had to wait get a thread each in that child, so neither
many subjects nor many hangs need more processes. A second child stands in while the first is blocked by one call.
"""

import asyncio
import errno
import sys
from pathlib import Path
from typing import NamedTuple

from nodevet.host.probe_process import ProbeCall, ProbeProcess, Reply, Request
from nodevet.host.subject_locks import SubjectLocks, still_stuck
from nodevet.runtime.children import DYING, Hung

QUEUE_FOR = 0.05  # seconds of waiting after which a call gets a thread of its own
MAX_BLOCKED = 0.2  # seconds that one call may block a child before another is started
PROTOCOL = "3"  # raise it, here and in the child, when the framing or a function changes
_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("probe_child.py")), PROTOCOL)


class ProbeAnswer(NamedTuple):
    reply: Reply
    waited: float  # seconds that passed before the subject was asked


class SubjectQueue:
    """Lets one call at a time work on a subject, so that stuck ones can't pile up."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.callers = 0
        self.abandoned: ProbeCall | None = None
        self.unanswered_since: float | None = None

    def started(self, now: float) -> None:
        self.unanswered_since = self.unanswered_since or now

    @property
    def is_idle(self) -> bool:
        return not self.callers and (not self.abandoned or self.abandoned.is_over)


class _Timer:
    """Expires once the subject has had all of the caller's time, or at `limit` if it was asked too late for that."""

    def __init__(self, queue: SubjectQueue, deadline: float, limit: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = queue
        self._limit = limit
        self._asked = self._loop.time()
        self._handle = self._loop.call_at(min(deadline, limit), self._check)
        self.allowed = deadline - self._asked
        self.timeout = asyncio.timeout(None)
        self.hung = False

    @property
    def waited(self) -> float:
        return max((self._queue.unanswered_since or self._loop.time()) - self._asked, 0)

    def _check(self) -> None:
        now, due = self._loop.time(), self._asked + self.waited + self.allowed
        self.hung = bool(self._queue.unanswered_since) and now >= due
        if self.hung or now >= self._limit:
            self.timeout.reschedule(now)
        else:
            self._handle = self._loop.call_at(min(max(due, now + 0.005), self._limit), self._check)

    def cancel(self) -> None:
        self._handle.cancel()


class ProbePool:
    def __init__(self, locks: SubjectLocks) -> None:
        self._queues = locks.probed
        self._sending = asyncio.Lock()
        self._processes: list[ProbeProcess] = []

    async def call(self, subject: str, deadline: float, limit: float, request: Request) -> ProbeAnswer:
        """Has a child run one probe.

        It raises `Hung` at the deadline, which moves on by the time spent waiting for a child, but not past `limit`.
        Our own trouble raises `ChildProcessError`, which must not pass for an answer about the subject.
        """
        if deadline <= asyncio.get_running_loop().time():
            raise Hung("")
        self._drop_if_idle(subject)
        queue = self._queues.get(subject) or self._queues.setdefault(subject, SubjectQueue())
        queue.callers += 1
        timer = _Timer(queue, deadline, limit)
        try:
            async with timer.timeout, queue.lock:
                await _wait_for_abandoned(queue, timer.allowed)
                return await self._ask(subject, queue, timer, request)
        except TimeoutError:
            if not timer.hung:
                raise ChildProcessError(errno.ECHILD, "no probe child was free to ask in time") from None
            if queue.abandoned:
                queue.abandoned.process.retire()
            raise Hung("") from None
        finally:
            timer.cancel()
            queue.callers -= 1
            self._drop_if_idle(subject)

    async def _ask(self, subject: str, queue: SubjectQueue, timer: _Timer, request: Request) -> ProbeAnswer:
        call = await self._send(queue, request)
        try:
            reply = await asyncio.shield(call.reply)
        except asyncio.CancelledError:
            call.awaited = False
            if call.thread:
                queue.abandoned = call
                call.reply.add_done_callback(lambda _: self._drop_if_idle(subject))
            # One that began too late to be judged goes on, so that the next try can tell.
            began_late = call.thread and timer.timeout.expired() and not timer.hung
            if call.process.retired or not began_late:
                call.process.retire()
            raise
        waited, queue.unanswered_since = timer.waited, None
        first, *others = self._serving() or [call.process]
        for process in others if not first.blocked_by else ():
            process.retire()
        if not reply:
            raise ChildProcessError(errno.ECHILD, "the probe child died; if nodevet was upgraded, restart the agent")
        return ProbeAnswer(reply, waited)

    async def _send(self, queue: SubjectQueue, request: Request) -> ProbeCall:
        loop = asyncio.get_running_loop()
        asked = loop.time()
        async with self._sending:
            if len(serving := self._serving()) == 1 and (busy := serving[0].blocked_by):
                await asyncio.wait([busy.reply], timeout=busy.sent + MAX_BLOCKED - loop.time())
                serving = self._serving()
            process = next((process for process in serving if not process.blocked_by), None) or self._start()
            crowded = loop.time() - asked > QUEUE_FOR or any(process.calls for process in serving)
            return process.send(request, queue.started, threaded=crowded)

    def _serving(self) -> list[ProbeProcess]:
        return [process for process in self._processes if not process.retired]

    def _start(self) -> ProbeProcess:
        try:
            process = ProbeProcess(_COMMAND)
        except OSError as error:
            raise ChildProcessError(errno.ECHILD, f"cannot start the probe child: {error.strerror}") from None
        self._processes = [*(other for other in self._processes if other.calls or not other.retired), process]
        return process

    def _drop_if_idle(self, subject: str) -> None:
        if (queue := self._queues.get(subject)) and queue.is_idle:
            del self._queues[subject]

    @property
    def exits(self) -> list[asyncio.Future[int]]:
        """For each child, a future that is done once it has ended."""
        return [process.status for process in self._processes]

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()


async def _wait_for_abandoned(queue: SubjectQueue, allowed: float) -> None:
    """Waits for an abandoned call to end. Raises `Hung` once that call has taken longer than this caller allows."""
    if not (stuck := queue.abandoned):
        return
    loop = asyncio.get_running_loop()
    until = max(stuck.began + allowed, loop.time() + DYING)
    while not stuck.is_over:
        if loop.time() >= until:
            stuck.process.retire()
            raise still_stuck(stuck.process.pid)
        await asyncio.wait([stuck.reply], timeout=min(DYING, until - loop.time()))
    queue.abandoned = None
    if stuck.reply.done() and stuck.reply.result():
        queue.unanswered_since = None
