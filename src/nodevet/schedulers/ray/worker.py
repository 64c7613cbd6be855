"""One Ray worker, as the supervisor sees it through its keeper."""

import asyncio
import contextlib
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.runtime.process_tree import end_descendants
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.keeper import Ending

KEEPER_ENDS_WITHIN = 20.0  # seconds after the deadline; then we kill the worker, as its keeper may be frozen
log = logging.getLogger(__name__)


class RayWorker:
    """A worker that can be drained. `last_deadline` is for when the supervisor is told to stop, or dies."""

    def __init__(self, last_deadline: float, has_guarded_tasks: Callable[[], bool]) -> None:
        self.address = ""  # once it has joined
        self.reason = ""  # once it is draining
        self.ending = Ending.FAILED
        self.status = 1
        self.ended = asyncio.Event()
        self.has_deadline = asyncio.Event()  # once a drain is enforced
        self._last_deadline = last_deadline
        self._has_guarded_tasks = has_guarded_tasks
        self._failed: list[int] = []  # the processes whose tasks wait to be retried
        self._deadline = 0.0
        self._kill_at = float("inf")

    @contextlib.asynccontextmanager
    async def started(
        self, python: str, command: Sequence[str], env: Mapping[str, str], locks: Sequence[int]
    ) -> AsyncIterator[Self]:
        """Starts the worker, which holds the `locks` too. On the way out it is drained, and nothing of it is left."""
        ours, its = socket.socketpair()
        reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        keeper = str(Path(__file__).with_name("keeper.py")), str(float(self._last_deadline))
        with contextlib.closing(self._writer):
            try:  # apart from us, as a Ctrl-C that reached the raylet would be charged for
                self._keeper = await asyncio.create_subprocess_exec(
                    python, *keeper, *command, stdin=its.fileno(), env=env, start_new_session=True, pass_fds=locks
                )
            except OSError as error:
                raise BadInput(f"cannot run {python}: {error.strerror}") from None
            finally:
                its.close()
            following = asyncio.create_task(self._follow_keeper(reader))
            try:
                yield self
            finally:
                self.drain("the supervisor was told to stop", self._last_deadline)
                try:
                    await asyncio.shield(following)
                finally:
                    await following

    def drain(self, reason: str, seconds: float, *, enforce: bool = True) -> None:
        """Drains the worker. Unless it is enforced, the deadline ends nothing, and the worker goes when it is idle."""
        if self.ended.is_set() or (self.reason and not (enforce and not self.has_deadline.is_set())):
            return
        self._deadline = max(self._deadline, time.monotonic() + seconds)
        self.reason = one_line(reason)
        log.warning(
            "%s; draining the worker, %s", self.reason, f"for at most {seconds:g}s" if enforce else "until it is idle"
        )
        # Ray charges for a removal before the deadline that it was told, and a failed task should not wait so long.
        told = 0 if self._has_guarded_tasks() else seconds
        self._send(drain=f"nodevet: {self.reason}", seconds=seconds, enforce=enforce, told=told)
        if enforce:
            self._kill_at = self._deadline + KEEPER_ENDS_WITHIN
            self.has_deadline.set()

    @contextlib.contextmanager
    def not_waiting_for(self, pid: int) -> Iterator[None]:
        """Meanwhile, the drain ends as soon as only such processes are busy."""
        self._failed.append(pid)
        self._send(failed=self._failed)
        try:
            yield
        finally:
            self._failed.remove(pid)
            self._send(failed=self._failed)

    def terminate(self, reason: str) -> None:
        self.drain(reason, 0)
        self._send(now=True)
        self._kill_at = max(self._deadline, time.monotonic()) + KEEPER_ENDS_WITHIN

    def retire_if_idle(self, reason: str) -> None:
        self._send(if_idle=f"nodevet: {reason}")

    def _send(self, **order: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(order).encode() + b"\n")

    async def _follow_keeper(self, reader: asyncio.StreamReader) -> None:
        closed, listening = asyncio.Event(), asyncio.create_task(self._listen(reader))
        listening.add_done_callback(lambda _: closed.set())
        while not closed.is_set() and time.monotonic() < self._kill_at:
            await set_or_after(closed, 0.5)
        listening.cancel()
        await in_thread(partial(end_descendants, 0, self._keeper.pid))  # nothing, unless the keeper froze or was killed
        self.ended.set()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            async for line in reader:
                message = json.loads(line)
                if "joined" in message:
                    self.address = message["joined"]
                    log.info("the worker has joined, at %s", self.address)
                if "warning" in message:
                    log.warning("%s", one_line(message["warning"]))
                if "ended" in message:
                    self.ending = Ending(message["ended"])
                    self.status = max(1, message["status"] or 0)
