"""Keeps what Slurm shows of this node true to the verdict, and asks the controller as seldom as that allows."""

import asyncio
import contextlib
import random
from functools import partial
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.mirror import UNREAD
from nodevet.agent.planned import LEASE, follow_planned_work
from nodevet.checks import failed
from nodevet.model import AGENT, Mode, Remedy, Subject, one_line
from nodevet.policy.record import Attempt
from nodevet.schedulers.slurm import drains, features, traces
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.eviction import JobEvictor
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

SLURM = "slurm"
SPREAD = 0.5  # seconds over which nodes spread a change that many may see at once
SPREAD_AT_START = 5.0
SECOND_LOOK = 2.0  # after a change, for what a hook that raced us wrote


class DesiredState(NamedTuple):
    """All that Slurm should hear of. While it stays the same, only the timer makes us call."""

    reason: str = ""
    faults: frozenset[tuple[str, str, str]] = frozenset()  # those that are this node's alone
    features: tuple[str, ...] | None = None  # None: leave them be
    observing: bool = False


class SlurmReconciler:
    def __init__(self, agent: Agent, options: SlurmOptions) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._options = options
        self._controller = SlurmController(agent.host, agent.settings.agent.node, options)
        self._evictor = JobEvictor(agent, self._controller, options.max_requeues)
        self._seen = DesiredState()
        self._worded: tuple[object, str] = (None, "")
        self._troubles = 0  # in a row
        self._waits = 0  # looks in a row at a node that Slurm may return by itself

    async def reconcile(self) -> None:
        loop, self._seen = asyncio.get_running_loop(), self._wish()._replace(reason="", faults=frozenset())
        due = loop.time() + random.uniform(0, min(SPREAD_AT_START, self._options.every))
        unsettled = False
        while True:
            changed, wish = self._ledger.next_change(), self._wish()
            if wish != self._seen:
                delay = 0 if wish.faults - self._seen.faults else random.uniform(0, SPREAD)
                due, self._seen, unsettled = min(due, loop.time() + delay), wish, True
            if loop.time() < due:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()
                continue
            pause = await self._look()
            if (unsettled or self._seen != wish) and not self._troubles:
                pause, unsettled = min(pause, SECOND_LOOK), False
            due = loop.time() + pause * random.uniform(0.5, 1.5)

    async def obstacle(self, attempt: Attempt) -> str:
        if self._wish().observing:
            return "nothing is repaired in observe mode"
        if not self._remembers:
            return "Slurm has not been asked yet"
        try:
            jobs = await self._controller.jobs()
            return drains.repair_obstacle(await self._controller.node(), jobs)
        except SlurmError as trouble:
            return str(trouble)

    @property
    def rebooter(self) -> "SlurmReconciler":
        return self

    async def reboot(self, attempt: Attempt) -> str:
        """The drain's own reason stands, with its mark."""
        try:
            if not (obstacle := await self.obstacle(attempt)):
                await self._controller.reboot()
        except SlurmError as trouble:
            obstacle = str(trouble)
        return obstacle and f"no reboot: {obstacle}"

    @property
    def _remembers(self) -> bool:
        return bool(self._agent.notes(SLURM).data)

    @property
    def _is_stale(self) -> bool:
        """Whether some result is still from before our start. Since then, a hook may have drained for a new fault."""
        runners = self._agent.pool.runners.values()
        return not all(runner.finished or runner.paused or runner.check.deep for runner in runners)

    def _wish(self) -> DesiredState:
        settings, verdict = self._agent.settings, self._ledger.verdict
        if settings.agent.mode is Mode.OBSERVE:
            return DesiredState(observing=True)
        reason = drains.reason_for(verdict, [name for name, check in settings.checks.items() if check.deep])
        # A message's figures change with every round, which is no news to Slurm.
        stops = [(fault.check, fault.subject, fault.code) for fault in verdict.faults if fault.stops_work]
        gist = (stops[0], drains.MARK in reason) if stops else reason
        if gist != self._worded[0]:
            self._worded = gist, reason
        own = frozenset((fault.check, fault.subject, fault.code) for fault in policy.disruptions(verdict))
        labelled = self._options.features and not self._ledger.record.pending
        return DesiredState(self._worded[1], own, features.of_labels(self._agent.labels()) if labelled else None)

    async def _look(self) -> float:
        """Mends what differs. Returns the seconds until the next look."""
        every, stale = self._options.every, self._is_stale
        if self._wish().observing:
            return every
        try:
            node = await self._controller.node()
            await self._mend(node)
        except SlurmError as trouble:
            self._troubles += 1
            if self._troubles == 1:
                await self._ledger.record_event("slurm-trouble", one_line(f"{trouble}; trying again"))
            return min(2.0 ** min(self._troubles - 1, 20), every / 4 if self._wish().faults else every)
        if self._troubles:
            self._troubles = 0
            await self._ledger.record_event("slurm-reached", "Slurm answers again")
        wish = self._wish()
        self._waits = self._waits + 1 if wish.reason and drains.may_return(node) else 0
        if self._waits:
            return min(1 + self._waits / 10, every / 4)
        to_resume = node.out and drains.is_ours(node) and not wish.reason
        if to_resume and stale:
            return min(SECOND_LOOK, every / 4)
        return every / 4 if wish.faults or to_resume else every

    async def _mend(self, node: SlurmNode) -> None:
        if self._wish().observing:  # a reload came while we asked
            return
        await self._inherit(node)
        await self._follow_maintenance(node)
        verdict, wish = self._ledger.verdict, self._wish()
        self._seen = wish  # it may be newer than the one that woke us
        hands_off = drains.is_marked(node) and (not self._remembers or drains.is_open(verdict, drains.INHERITED))
        refused_at = traces.time_of(self._agent.settings.agent.endpoint.path, traces.REFUSED)
        step = drains.decide(node, wish.reason, refused_at)
        if step.changes and not hands_off and (wish.reason or not self._is_stale):
            await self._controller.update(*step.changes)
            await self._ledger.record_event("slurm-drained" if wish.reason else "slurm-resumed", step.why)
        elif hands_off and (changes := drains.keep_out(node)):
            await self._controller.update(*changes)
        if self._options.evict and wish.faults and (node.out or step.changes):
            await self._evictor.evict(node)
        if wish.features is not None and features.changes(node, wish.features):
            if step.changes:  # time has passed, and the site's own features must be current
                node = await self._controller.node()
            if changes := features.changes(node, wish.features):
                await self._controller.update(*changes)
                await self._ledger.record_event(
                    "slurm-features", f"set the features: {', '.join(wish.features) or 'none'}"
                )

    async def _inherit(self, node: SlurmNode) -> None:
        """A marked drain that we can't remember stands for a fault that the state took with it."""
        verdict = self._ledger.verdict
        if drains.is_open(verdict, drains.INHERITED) and not node.out:
            await self._agent.clear((AGENT, drains.INHERITED), SLURM, "an operator resumed the node in Slurm")
        if self._remembers or drains.is_open(verdict, UNREAD):
            return
        self._agent.notes(SLURM).data["seen"] = True
        if drains.is_marked(node):
            was = node.reason.removeprefix(drains.PREFIX).partition(drains.MARK)[0].strip()
            message = one_line(f"the agent's state was lost while the node was drained for: {was}")
            finding = failed(Subject.NODE, drains.INHERITED, message, Remedy.INVESTIGATE)
            await self._ledger.apply(partial(policy.report, finding=finding, by=AGENT, check=AGENT))
        else:
            await self._ledger.apply(policy.advance)

    async def _follow_maintenance(self, node: SlurmNode) -> None:
        planned = self._options.maintenance and node.has("maintenance", "maint")
        reason = "a maintenance reservation in Slurm" if planned else ""
        await follow_planned_work(self._agent, SLURM, reason, max(LEASE, 4 * self._options.every))
