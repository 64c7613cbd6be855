"""The hooks' slow way: the verdict is bad, or no agent answers. `cli.fast_slurm` has the good case."""

import asyncio
import contextlib
import fcntl
import os
import sys
import time

from msgspec.structs import replace

from nodevet.agent.once import check_in_place_of_agent
from nodevet.agent.settings import Settings
from nodevet.api.client import Client
from nodevet.errors import NoAnswer, NodevetError
from nodevet.host import Host
from nodevet.model import AGENT, Mode, Verdict, one_line
from nodevet.schedulers.slurm import drains, traces
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode


class Hook:
    """`refuses` is kept true to what is known so far, for whoever ends this at its deadline."""

    def __init__(self, name: str, deadline: float, asked: int | None) -> None:
        """`asked` is the status that the agent gave the fast way, if it gave one."""
        self.refuses = asked == 1
        self._name = name
        self._deadline = deadline
        self._asked = asked
        self._socket = ""

    def run(self, settings: Settings, node: str, *, alone: bool = True) -> None:
        """With `alone` false, the settings aren't the agent's, so no check is run in its place."""
        self._socket = settings.agent.endpoint.path
        if self._name == "healthcheck" and not self._take_turn():
            say("an earlier health check is still at work")
            return
        verdict = self._ask(settings)
        if verdict or alone:
            asyncio.run(self._act(settings, node, verdict))

    def status(self) -> int:
        """Only a Prolog fails. Slurm would answer a failed Epilog with a drain that nobody lifts."""
        if self._name != "prolog" or not self.refuses:
            return 0
        self._leave(traces.REFUSED)
        return 1

    @property
    def _left(self) -> float:
        return max(0.1, self._deadline - time.monotonic())

    def _ask(self, settings: Settings) -> Verdict | None:
        if self._asked == NoAnswer.exit_status:
            return None
        try:
            with self._client(settings) as client:
                if self._asked is None:
                    with contextlib.suppress(NoAnswer):  # a slow check: the verdict as it stands will do
                        return client.run(timeout=self._left / 3)
                return client.verdict()
        except NodevetError:
            return None

    def _client(self, settings: Settings) -> Client:
        return Client(str(settings.agent.endpoint), tls=settings.tls, timeout=min(3, self._left / 4))

    async def _act(self, settings: Settings, name: str, answer: Verdict | None) -> None:
        verdict, complete = (answer, True) if answer else await self._check_alone(settings)
        deep = [key for key, check in settings.checks.items() if check.deep]
        reason = drains.reason_for(verdict, deep)
        kept = bool(answer) and "slurm" in settings.parts  # the agent words, marks and lifts the drain
        self.refuses = bool(reason)
        if reason and not kept:
            self._leave(traces.DRAINED)
        lifts = self._name == "healthcheck" and complete and not kept
        if kept:
            self._erase(traces.DRAINED)
        if settings.agent.mode is Mode.OBSERVE or not (reason or lifts):
            return
        host = Host()
        try:
            controller = SlurmController(host, name or verdict.node, settings.parts.get("slurm") or SlurmOptions())
            node = await controller.node()
            if drains.is_open(verdict, drains.INHERITED) and not node.out:
                reason = drains.reason_for(self._forgive(settings, verdict), deep)
                self.refuses = bool(reason)
            if not self._hands_off(node, kept, bool(answer)):
                reason = reason.removesuffix(drains.MARK) if kept else reason
                step = drains.decide(node, reason, traces.time_of(self._socket, traces.REFUSED))
                if step.changes:
                    await controller.update(*step.changes)
            elif changes := drains.keep_out(node):
                await controller.update(*changes)
            if not reason and not node.rebooting:
                self._erase(traces.DRAINED)
        except SlurmError as trouble:
            say(str(trouble))
        finally:
            host.close()
        if reason:
            say(reason.removeprefix(drains.PREFIX))

    def _hands_off(self, node: SlurmNode, kept: bool, answered: bool) -> bool:
        """Only an agent knows whether a repair was made; and only one that was there knows of the fault at all."""
        if kept:
            return node.out
        return drains.is_marked(node) and not (answered and self._drained_in_this_boot(node))

    def _drained_in_this_boot(self, node: SlurmNode) -> bool:
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return node.since > booted and bool(traces.time_of(self._socket, traces.DRAINED))

    async def _check_alone(self, settings: Settings) -> tuple[Verdict, bool]:
        """The verdict, and whether the stored faults are in it."""
        try:
            return await check_in_place_of_agent(settings, self._left * 0.6), True
        except NoAnswer as error:
            say(str(error))
        return await check_in_place_of_agent(settings, self._left * 0.6, with_store=False), False

    def _forgive(self, settings: Settings, verdict: Verdict) -> Verdict:
        """An operator's resume ends an inherited drain, even if a job comes before the agent has seen it."""
        with contextlib.suppress(NodevetError), self._client(settings) as client:
            return client.clear(AGENT, drains.INHERITED, reason="an operator resumed the node in Slurm").verdict
        faults = tuple(fault for fault in verdict.faults if fault.code != drains.INHERITED)
        return replace(verdict, faults=faults)

    def _take_turn(self) -> bool:
        """Slurm starts a health check whether or not the last has ended. The lock goes with the process."""
        try:
            fcntl.flock(self._open(traces.BUSY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _leave(self, trace: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._open(trace))

    def _erase(self, trace: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._socket and self._socket + trace)

    def _open(self, trace: str) -> int:
        if not self._socket:
            raise FileNotFoundError
        os.makedirs(os.path.dirname(self._socket) or ".", 0o755, exist_ok=True)
        return os.open(self._socket + trace, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def say(sentence: str) -> None:
    with contextlib.suppress(OSError):
        print(f"nodevet: {one_line(sentence, 1000)}", file=sys.stderr, flush=True)
