"""How a hook learns the verdict: from the agent, or else from the fallback."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from nodevet import policy
from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint, Tls
from nodevet.api.gate import NO_ANSWER, Reply
from nodevet.errors import NodevetError, TimedOut
from nodevet.jobs.assessment import Assessment, SourcedVerdict
from nodevet.model import AGENT, Verdict
from nodevet.schedulers.slurm import drains
from nodevet.schedulers.slurm.ask import FOR_CHECKS, ask_agent
from nodevet.schedulers.slurm.options import SlurmOptions


@dataclass(frozen=True)
class HookSettings:
    """What a hook needs of the node's configuration."""

    node: str
    endpoint: Endpoint
    tls: Tls | None
    observing: bool
    slurm: SlurmOptions | None
    deep_checks: Collection[str]
    fallback: Callable[[float], Awaitable[Assessment]]  # judges the node with no agent, within so many seconds


@dataclass(frozen=True)
class Judgement:
    """What a hook has found out about the node, from the agent or from the fallback."""

    assessment: Assessment
    by_agent: bool

    @property
    def verdict(self) -> Verdict | None:
        return min((source.verdict for source in self.assessment.sources), key=policy.may_start, default=None)

    @property
    def starting(self) -> bool:
        return bool(self.verdict and drains.drain_reason(self.verdict) == drains.STARTING)


async def judge(hook: str, settings: HookSettings, reply: Reply | None, deadline: float) -> Judgement:
    """Judges the node after fresh checks. `reply` is what the agent has told the hook already, if anything."""
    agents = _ask_agent(hook, settings, reply, deadline)
    return Judgement(agents or await settings.fallback(seconds_until(deadline) * FOR_CHECKS), by_agent=bool(agents))


def clear_inherited(settings: HookSettings, verdict: Verdict, deadline: float) -> Verdict:
    """Clears an inherited drain that an operator has resumed, for a job that comes before the agent sees that."""
    with contextlib.suppress(NodevetError), _client(settings, deadline) as client:
        return client.clear(AGENT, drains.INHERITED, reason="an operator resumed the node in Slurm").verdict
    return replace(verdict, faults=tuple(fault for fault in verdict.faults if fault.code != drains.INHERITED))


def seconds_until(deadline: float) -> float:
    return max(0.1, deadline - time.monotonic())


def _ask_agent(hook: str, settings: HookSettings, reply: Reply | None, deadline: float) -> Assessment | None:
    if socket := settings.endpoint.path:
        reply = reply or ask_agent(hook, [socket], seconds_until(deadline))
        if not (reply and reply.answered):
            return None
    overdue = reply.sentence if reply and reply.status == NO_ANSWER else None
    with contextlib.suppress(NodevetError), _client(settings, deadline) as client:
        try:
            if not reply:  # over TCP, which the gate's client doesn't speak
                client.run(timeout=seconds_until(deadline) * FOR_CHECKS)
        except TimedOut:
            overdue = "the checks gave no result in time"
        return Assessment((SourcedVerdict(client.verdict(), confined=False),), overdue=overdue)
    return None


def _client(settings: HookSettings, deadline: float) -> Client:
    return Client(str(settings.endpoint), tls=settings.tls, timeout=min(3, seconds_until(deadline) / 4))
