"""The agent's side of the NVML child."""

import asyncio
import contextlib
import importlib.util
import marshal
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from nodevet.host.nvml import library
from nodevet.host.nvml.readings import NvmlEvent, NvmlPoll, NvmlStatus, Reading
from nodevet.host.subject_locks import SubjectLocks
from nodevet.host.view import Host
from nodevet.runtime.children import DYING, Child, Hung

SUBJECT = "NVML"
REPRIEVE = 3.0  # seconds that a child which is still attaching gets for the next try to begin
SETTLED = 10.0  # a child that dies younger than this is not replaced until the next round
DETACHING = 5.0  # seconds to wait for a child to go: with no persistence mode, it takes the GPUs down with it
SPACING = 0.25  # between the polls that events cause: a job can raise thousands of Xids a second
MAX_EVENTS = 128
_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("child.py")))


class NvmlSession:
    """At most one child, which stays attached between polls to hear events."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._locks = SubjectLocks()
        self._began = 0.0
        self._received = bytearray()
        self._snapshot: NvmlPoll | None = None  # of the poll under way, as far as it has come
        self._answered: asyncio.Future[None] | None = None
        self._upgraded = False
        self._reprieve: asyncio.TimerHandle | None = None
        self._ended: tuple[Child, float] | None = None  # and when
        self._suspects: list[int] = []  # asked last, in case a hang takes a lock that the others need
        self._hang = NvmlPoll()  # what to repeat while that child is stuck
        self._absence: library.Absence | None = None
        self._events: dict[tuple[str, int], NvmlEvent] = {}
        self._news = asyncio.Event()
        self._told = -SPACING

    async def poll(self, host: Host, *, expected: bool = False, afresh: bool = False) -> NvmlPoll:
        """Returns by the deadline, with what there is by then.

        Unless GPUs are `expected`, a machine that had none is not asked each time. NVML lists the GPUs when it starts,
        so it takes `afresh` to see one come back.
        """
        absence, now = self._absence, host.clock()
        if absence and not expected and absence.holds(await library.traces(host), now):
            return NvmlPoll(error=absence.error)
        if afresh and not (self._reprieve or self._news.is_set()):
            self._end()
        self._news.clear()
        snapshot = await self._poll(host)
        if self._upgraded:
            snapshot = await self._poll(host)
        self._absence = None
        if not (snapshot.gpus or self._reprieve):
            await self.close(DYING)
            if snapshot.counted or snapshot.error in (NvmlStatus.NO_PERMISSION, NvmlStatus.OPERATING_SYSTEM):
                traces = await library.traces(host.within(2 * DYING))
                # A library can't arrive without a trace, so short pauses are only for one that came as the child left.
                awaited = snapshot.error == NvmlStatus.LIBRARY_NOT_FOUND and not any(library.NAME in p for p in traces)
                since = now - library.LONGEST_PAUSE * awaited
                self._absence = library.Absence(
                    snapshot.error, traces, min(since, absence.since if absence else now), now
                )
        return snapshot

    async def news(self) -> None:
        """Returns once there is an event that no poll has followed."""
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._told + SPACING - loop.time())
        await self._news.wait()
        self._told = loop.time()

    def take_events(self) -> list[NvmlEvent]:
        """The Xids since the last call, each once for a GPU."""
        if not self._child:  # else each brief attachment could ask for the next
            self._news.clear()
        events, self._events = self._events, {}
        return list(events.values())

    async def close(self, patience: float = DETACHING) -> None:
        self._end()
        if self._ended and not self._ended[0].status.done():
            await asyncio.wait([self._ended[0].status], timeout=patience)

    async def let_go(self, deadline: float) -> None:
        """Closes after a poll, unless that would make the next try begin a slow attachment all over again."""
        if self._child and not self._reprieve:
            await self.close(max(deadline - asyncio.get_running_loop().time(), DYING))

    async def _poll(self, host: Host) -> NvmlPoll:
        loop, self._locks, self._upgraded = asyncio.get_running_loop(), host.locks, False
        allowed = host.deadline - loop.time()
        if self._ended and not self._ended[0].status.done():  # slow to go is not yet stuck
            await asyncio.wait([self._ended[0].status], timeout=self._ended[1] + allowed / 2 - loop.time())
        try:
            async with self._locks.take(SUBJECT, host.deadline + DYING):
                self._hang = NvmlPoll()
                return await self._ask(host, allowed)
        except Hung as hung:
            gpus = [Reading(gpu.index, hung=gpu.hung, address=gpu.address) for gpu in self._hang.gpus]
            return NvmlPoll(hung=not any(gpu.hung for gpu in gpus), hang_detail=str(hung), gpus=gpus)
        except BaseException:
            self._end()
            raise

    async def _ask(self, host: Host, allowed: float) -> NvmlPoll:
        loop, new = asyncio.get_running_loop(), not self._child
        if self._reprieve:
            self._reprieve.cancel()
            self._reprieve = None
        else:
            child = self._child or self._start(host)
            self._snapshot, self._answered = None, loop.create_future()
            assert child.stdin
            with contextlib.suppress(BrokenPipeError):  # reading will tell
                child.stdin.write(marshal.dumps((self._suspects, min(allowed / 16, 1.0))))
        assert self._answered
        await asyncio.wait([self._answered], timeout=host.deadline - loop.time())
        snapshot = msgspec.structs.replace(self._snapshot or NvmlPoll())
        silent = [gpu for gpu in snapshot.gpus if not gpu.answered]
        if not self._answered.done():
            self._blame(snapshot, silent)
            self._hang = snapshot
            if new and not (silent and silent[0].address):
                self._reprieve = loop.call_later(REPRIEVE, self._end)
            else:
                await self.close(0)
        self._suspects = [gpu.index for gpu in silent if gpu.hung or gpu is silent[0]]
        snapshot.gpus = sorted(snapshot.gpus, key=lambda gpu: gpu.index)
        return snapshot

    def _blame(self, snapshot: NvmlPoll, silent: list[Reading]) -> None:
        """A silent GPU may only be queuing behind an earlier one, unless a later one has answered."""
        if len(silent) == len(snapshot.gpus) != 1:
            snapshot.hung = True
            return
        for at, gpu in enumerate(snapshot.gpus):
            overtaken = any(later.answered for later in snapshot.gpus[at:])
            gpu.hung = not gpu.answered and (gpu is silent[0] or overtaken or gpu.index in self._suspects)

    def _start(self, host: Host) -> Child:
        loop, binding = asyncio.get_running_loop(), importlib.util.find_spec("pynvml")
        folder = os.path.dirname(binding.origin) if binding and binding.origin else ""
        self._child = child = Child([*_COMMAND, folder, *library.candidates(host)], stdin=True)
        self._began, self._received = loop.time(), bytearray()
        loop.add_reader(child.stdout, self._hear)
        return child

    def _hear(self) -> None:
        child = self._child
        if child and not self._read(child) and child is self._child:
            if asyncio.get_running_loop().time() - self._began > SETTLED:
                self._news.set()
            self._take("crash", "it died")
            self._end()

    def _read(self, child: Child) -> bool:
        """False at the end of the pipe."""
        try:
            chunk = os.read(child.stdout, 1 << 16)
        except BlockingIOError:
            return True
        data = self._received
        data += chunk
        while len(data) >= (end := 4 + int.from_bytes(data[:4])):
            message = marshal.loads(data[4:end])
            del data[:end]
            self._take(*message)
        return bool(chunk)

    def _take(self, kind: str, body: Any) -> None:
        if kind == "event":
            if all(body) and len(self._events) < MAX_EVENTS:
                self._events.setdefault(body, NvmlEvent(body[0], body[1], datetime.now(UTC)))
            self._news.set()
            return
        if not self._answered or self._answered.done():
            return
        snapshot = self._snapshot = (
            msgspec.convert(body, NvmlPoll) if kind == "driver" else self._snapshot or NvmlPoll()
        )
        if kind == "gpu":
            reading = msgspec.convert(body, Reading)
            snapshot.gpus = [reading if gpu.index == reading.index else gpu for gpu in snapshot.gpus]
        elif kind != "driver":
            snapshot.crash, self._upgraded = body or "it was ended", kind == "upgraded"
        if snapshot.crash or all(gpu.answered for gpu in snapshot.gpus):
            self._answered.set_result(None)
        if snapshot.crash:
            self._end()

    def _end(self) -> None:
        if self._reprieve:
            self._reprieve.cancel()
        child, self._child, self._reprieve = self._child, None, None
        if child:
            self._read(child)  # events that it has sent are not lost
            self._locks.abandon(SUBJECT, child)
            self._ended = child, asyncio.get_running_loop().time()
            self._take("crash", "")
