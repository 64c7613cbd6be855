"""The hooks' slow way: the verdict is bad, or no agent answers. `cli.fast_slurm` has the good case."""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from nodevet import policy
from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint, Tls
from nodevet.api.gate import NO_ANSWER, REFUSED, Reply
from nodevet.errors import NodevetError, TimedOut
from nodevet.host import Host
from nodevet.jobs import gate
from nodevet.jobs.assessment import Assessment, SourcedVerdict
from nodevet.model import AGENT, Verdict, one_line
from nodevet.schedulers.slurm import drains, traces
from nodevet.schedulers.slurm.ask import FOR_CHECKS, ask_agent
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode


@dataclass(frozen=True)
class HookSettings:
    """What a hook needs of the node's configuration."""

    endpoint: Endpoint
    tls: Tls | None
    observing: bool
    slurm: SlurmOptions | None
    deep_checks: Collection[str]
    fallback: Callable[[float], Awaitable[Assessment]]  # judges the node with no agent, within so many seconds


class Hook:
    """One run of a hook. `refuses` is kept true to what is known so far, for whoever ends it at its deadline."""

    def __init__(self, name: str, deadline: float, reply: Reply | None) -> None:
        """`reply` is what the agent told the fast way, if one listened."""
        self.refuses = bool(reply and reply.answered and reply.status in (REFUSED, NO_ANSWER))
        self._name = name
        self._deadline = deadline
        self._reply = reply
        self._socket = ""

    def run(self, settings: HookSettings, node: str) -> None:
        self._socket = settings.endpoint.path
        if self._name == "healthcheck" and not self._lock():
            say("an earlier health check is still at work")
            return
        asyncio.run(self._act(settings, node, self._ask(settings)))

    def status(self) -> int:
        """The exit status. Only a Prolog fails: Slurm would answer a failed Epilog with a drain that nobody lifts."""
        if self._name != "prolog" or not self.refuses:
            return 0
        self._leave(traces.REFUSED)
        return 1

    @property
    def _left(self) -> float:
        return max(0.1, self._deadline - time.monotonic())

    def _ask(self, settings: HookSettings) -> Assessment | None:
        """The agent's verdict after fresh checks, or None if it doesn't answer."""
        reply = self._reply or (ask_agent(self._name, [self._socket], self._left) if self._socket else None)
        if self._socket and not (reply and reply.answered):
            return None
        overdue = reply.sentence if reply and reply.status == NO_ANSWER else None
        with contextlib.suppress(NodevetError), self._client(settings) as client:
            try:
                if not reply:  # over TCP, which the gate's client doesn't speak
                    client.run(timeout=self._left * FOR_CHECKS)
            except TimedOut:
                overdue = "the checks gave no result in time"
            return Assessment((SourcedVerdict(client.verdict(), confined=False),), overdue=overdue)
        return None

    def _client(self, settings: HookSettings) -> Client:
        return Client(str(settings.endpoint), tls=settings.tls, timeout=min(3, self._left / 4))

    async def _act(self, settings: HookSettings, name: str, agents: Assessment | None) -> None:
        assessment = agents or await settings.fallback(self._left * FOR_CHECKS)
        if assessment.trouble:
            say(assessment.trouble)
        if not (verdicts := [source.verdict for source in assessment.sources]):
            return
        verdict = min(verdicts, key=policy.may_start)
        # An overdue check keeps this job out. It is no fault yet, so the other hooks leave the node as it is.
        overdue = f"{drains.PREFIX} {assessment.overdue}" if assessment.overdue and self._name == "prolog" else ""
        reason = drains.drain_reason(verdict, settings.deep_checks)
        reason = overdue if overdue and reason in ("", drains.STARTING) else reason
        kept = bool(agents and settings.slurm)  # the agent words, marks and lifts the drain
        self.refuses = bool(reason)
        if reason and not kept:
            self._leave(traces.DRAINED)
        lifts = self._name == "healthcheck" and not (kept or assessment.trouble or assessment.overdue)
        if kept:
            self._erase(traces.DRAINED)
        if settings.observing or not (reason or lifts):
            return
        host = Host()
        try:
            controller = SlurmController(host, name or verdict.node, settings.slurm or SlurmOptions())
            node = await controller.node()
            if drains.has_agent_fault(verdict, drains.INHERITED) and not node.out:
                reason = drains.drain_reason(self._clear_inherited(settings, verdict), settings.deep_checks) or overdue
                self.refuses = bool(reason)
            if not self._hands_off(node, kept, bool(agents)):
                reason = reason.removesuffix(drains.MARK) if kept else reason
                step = drains.decide(node, reason, traces.time_of(self._socket, traces.REFUSED))
                if step.changes:
                    await controller.update(*step.changes)
            elif changes := drains.restore_drain(node):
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
        """Whether to leave a drain alone. Only an agent that was there knows of its fault, and of any repair."""
        if kept:
            return node.out
        return drains.is_marked(node) and not (answered and self._drained_in_this_boot(node))

    def _drained_in_this_boot(self, node: SlurmNode) -> bool:
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return node.since > booted and bool(traces.time_of(self._socket, traces.DRAINED))

    def _clear_inherited(self, settings: HookSettings, verdict: Verdict) -> Verdict:
        """Clears an inherited drain that an operator has resumed, for a job that comes before the agent sees that."""
        with contextlib.suppress(NodevetError), self._client(settings) as client:
            return client.clear(AGENT, drains.INHERITED, reason="an operator resumed the node in Slurm").verdict
        faults = tuple(fault for fault in verdict.faults if fault.code != drains.INHERITED)
        return replace(verdict, faults=faults)

    def _lock(self) -> bool:
        """Takes a lock until we exit, if it is free. Slurm starts a health check whether or not the last has ended."""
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
    gate.say(one_line(sentence, 1000))
