"""What a worker's wrapper knows of its node: from the agent, the user's script, or with neither its own checks."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from nodevet import policy
from nodevet.agent import settings
from nodevet.agent.once import check_once
from nodevet.agent.runner import select
from nodevet.api import gate
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.errors import BadInput, NodevetError
from nodevet.host.subject_locks import SubjectLocks
from nodevet.jobs.local import HealthCheck
from nodevet.jobs.run import CANNOT_TELL, FRESH, RESTART, RETRY, Moment, blame_request
from nodevet.model import Outcome, Verdict
from nodevet.runtime.threads import in_thread

log = logging.getLogger(__name__)
RECONNECT = 1.0


class Health:
    """GPUs are given as words of the gate's protocol; none means the worker's."""

    def __init__(
        self, sockets: list[str], script: HealthCheck | None, config: Path | None, gpus: list[str], cache: float
    ) -> None:
        self._sockets, self._script, self._config, self._gpus, self._cache = sockets, script, config, gpus, cache
        self._alarm: Callable[[str], None] | None = None
        self._turn = asyncio.Lock()
        self._children = SubjectLocks()
        self._latest: Verdict | None = None
        self._began = self._ended = -math.inf
        self._met: dict[str, float] = {}  # when each socket last had an agent
        self._last_bad: tuple[float, Verdict] | None = None
        self._said = ""
        self.loyal = False  # whether an agent's last word stands while it is away; it knows of silences and old faults
        self._last_words: dict[tuple[str, ...], tuple[int, str]] = {}
        self._agents_verdict: Verdict | None = None
        self._answered = False
        self._watched = gpus

    @property
    def doubt(self) -> str:
        """Why the user's script could not tell, the last time."""
        return _doubt(self._latest) if self._script and self._latest else ""

    @property
    def gpus(self) -> list[str] | None:
        """The worker's; None for all."""
        return _listed(self._gpus)

    @property
    def polls(self) -> bool:
        """Whether checks are run here, and not only by an agent."""
        return bool(self._script) or not self._answered

    async def obstacle(self, gpus: list[str] | None = None, *, fresh: bool = False) -> str:
        """Why work may not start, or ""."""
        gpus = gpus or self._gpus
        words, patience = (("fresh", f"within={FRESH}"), FRESH) if fresh else ((), 0)
        answer = await self._ask(["gate", *words, *gpus], patience + gate.QUICK_TIMEOUT)
        if self.loyal and answer and answer[0] in (0, 1):
            self._last_words[tuple(gpus)], self._said = answer, ""
        elif self._last_words:
            self._warn("the agent does not answer, so its last verdict stands")
            answer = self._last_words.get(tuple(gpus), (1, "the agent does not answer"))
        self._answered = bool(answer)
        if answer and answer[0] == 1:
            return answer[1]
        if answer and answer[0]:
            self._warn(answer[1])
        verdict = await self._check(fresh) if self._script or not answer else None
        return policy.obstacle(verdict, _listed(gpus)) if verdict else ""

    async def blame(self, began: Moment, gpus: list[str], outcome: list[str]) -> tuple[bool, str]:
        """Whether a fault has overlapped a task that began then, and a sentence."""
        gpus, hung_after = gpus or self._gpus, time.monotonic() + FRESH

        async def ask() -> tuple[int, str] | None:
            request = [*blame_request(began, outcome), *gpus]
            return gate.spoken(await self._ask(request, FRESH + gate.QUICK_TIMEOUT, patient=True))

        def found_here() -> str:
            bad = self._last_bad
            return policy.obstacle(bad[1], _listed(gpus)) if bad and bad[0] >= began.clock else ""

        if not (answer := await ask()) and any(map(self._is_due_back, self._sockets)):
            if self._script:
                await self._check(fresh=True)
            while not found_here() and time.monotonic() < hung_after:
                last_try = not any(map(self._is_due_back, self._sockets))
                answer = await ask()  # only it knows of silences, and of faults that have cleared
                if answer or last_try:
                    break
                await asyncio.sleep(RETRY)
        if answer and answer[0] == NODE_AT_FAULT:
            return True, answer[1]
        verdict = await self._check(fresh=True) if self._script or not answer else None
        if why := found_here():
            return True, f"the node is at fault: {why}"
        if verdict and (doubt := _doubt(verdict)):
            return False, CANNOT_TELL + doubt
        if answer:
            return False, (CANNOT_TELL if answer[0] else "") + answer[1]
        if any(last > began.clock for last in self._met.values()):
            return False, f"{CANNOT_TELL}its checks pass now, but the agent has gone"
        return False, "the node is not at fault: its checks pass" if verdict else f"{CANNOT_TELL}no check ran"

    async def note(self, outcome: list[str]) -> None:
        await self._ask(["job", *outcome], gate.QUICK_TIMEOUT)

    async def verdict(self) -> Verdict | None:
        """The agent's; else that of the latest run here."""
        from nodevet.api.client import Client

        for path in self._sockets:
            with contextlib.suppress(NodevetError), Client(f"unix://{path}") as client:
                self._agents_verdict = await in_thread(client.verdict)
                break
        return self._agents_verdict or self._latest

    async def watch(self, every: float, alarm: Callable[[str], None], gpus: list[str] | None = None) -> None:
        """Raises the alarm at a fault that running tasks should be taken away from, whichever run finds it."""
        self._alarm, self._watched = alarm, gpus or self._gpus
        try:
            await asyncio.gather(self._watch_agent(alarm), self._poll(every))
        finally:
            self._alarm = None

    async def _watch_agent(self, alarm: Callable[[str], None]) -> None:
        while not (answer := await self._ask(["wait", *self._watched], None)) or answer[0] != NODE_AT_FAULT:
            await asyncio.sleep(RECONNECT)
        alarm(answer[1])

    async def _poll(self, every: float) -> None:
        while True:
            await asyncio.sleep(every)
            if self._script or not (self._last_words or await self._ask(["gate"], gate.QUICK_TIMEOUT)):
                await self._check(fresh=True)

    async def _check(self, fresh: bool) -> Verdict | None:
        """One run at a time. A fresh one is shared only by those who asked before it began."""
        asked = time.monotonic()
        if not fresh and asked - self._ended < self._cache:
            return self._latest
        async with self._turn:
            if self._began < asked and (fresh or self._ended < asked - self._cache or not self._cache):
                began = time.monotonic()
                self._latest = verdict = await self._run()
                self._began, self._ended = began, time.monotonic()
                if verdict:
                    self._notice(verdict)
            return self._latest

    async def _run(self) -> Verdict | None:
        if self._script:
            return await self._script.run(self._children)
        try:  # anew, as a check that follows a log would otherwise not see the same line again
            loaded = settings.load(self._config, parts=None)
        except BadInput as error:
            self._warn(str(error))
            return None
        return await check_once(
            loaded.agent, {name: loaded.checks[name] for name in select(loaded.checks)}, turns=self._children
        )

    def _notice(self, verdict: Verdict) -> None:
        if doubt := _doubt(verdict):
            self._warn(doubt)
        if policy.obstacle(verdict):
            self._last_bad = time.monotonic(), verdict
        if self._alarm and (hits := policy.disruptions(verdict, _listed(self._watched))):
            self._alarm(f"the node is at fault: {hits[0].check}: {hits[0].message}")

    async def _ask(self, words: list[str], timeout: float | None, *, patient: bool = False) -> tuple[int, str] | None:
        """As `gate.ask_first`, but it can be cancelled. If `patient`, no other agent stands in for one due back."""
        for path in self._sockets:
            try:
                reader, writer = await asyncio.open_unix_connection(path)
            except OSError:
                if patient and self._is_due_back(path):
                    return None
                continue
            try:
                writer.write(gate.request(words))
                async with asyncio.timeout(timeout):
                    status, sentence = (await reader.readline()).decode().split(" ", 1)
                return int(status), sentence.strip()
            except (OSError, ValueError):
                return 3, gate.NO_ANSWER + path
            finally:
                self._met[path] = time.monotonic()
                writer.close()
        return None

    def _is_due_back(self, path: str) -> bool:
        return time.monotonic() < self._met.get(path, -math.inf) + RESTART

    def _warn(self, doubt: str) -> None:
        """A broken check is not a broken node."""
        if doubt != self._said:
            log.warning("%s; going on all the same", doubt)
        self._said = doubt


def _listed(gpus: list[str]) -> list[str] | None:
    return next(([*filter(None, word[5:].split(","))] for word in gpus if word.startswith("gpus=")), None)


def _doubt(verdict: Verdict) -> str:
    return next((f"{check.name}: {check.message}" for check in verdict.checks if check.outcome is Outcome.UNKNOWN), "")
