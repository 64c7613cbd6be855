"""Keeps what Slurm shows of this node true to the verdict, and asks the controller as seldom as that allows."""

import asyncio
import random
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.handle import AgentHandle, RepairAttempt, RepairError
from nodevet.model import MIRROR_UNREAD, Decision, JobCount, Refused, one_line
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.slurm import comments, drains, features, ownership
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.drain_steps import DrainStep
from nodevet.schedulers.slurm.eviction import JobEvictor
from nodevet.schedulers.slurm.job_count import SlurmJobCounter
from nodevet.schedulers.slurm.job_ends import JobEndFinder
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.reservation import ReservationFollower
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

SPREAD = 0.5  # seconds over which nodes spread a change that many may see at once
SPREAD_AT_START = 5.0
DRAINED = "drained"  # a key of the notes
SECOND_POLL = 2.0  # seconds after a change, for what a hook that raced us wrote


class DesiredState(NamedTuple):
    """What Slurm should show. While it stays the same, only the timer makes us poll."""

    reason: str = ""
    faults: frozenset[tuple[str, str, str]] = frozenset()  # those that are this node's alone
    features: tuple[str, ...] | None = None  # None leaves them as they are
    observing: bool = False
    comment: str = ""


class SlurmReconciler:
    def __init__(self, handle: AgentHandle, options: SlurmOptions) -> None:
        self._handle = handle
        self._options = options
        self._controller = SlurmController(handle.host, handle.settings.node, options)
        self._evictor = JobEvictor(handle, self._controller, options.max_requeues)
        self._job_counter = SlurmJobCounter(self._controller, options.every)
        self._reservation = ReservationFollower(handle, self._controller, options)
        self._last_desired = DesiredState()
        self._reason: tuple[object, str] = (None, "")  # its cause, and the text that it first had
        self._may_have_comment = True  # one of ours, from before a restart
        self._failures = 0  # in a row
        self._quick_polls = 0  # in a row, of a node that Slurm may return by itself

    async def reconcile(self) -> None:
        handle, job_ends = self._handle, JobEndFinder(self._controller)
        with handle.before_fresh_run(self._reservation.confirm), handle.explaining_job_ends(job_ends.find_ending):
            await self._poll_when_due()

    async def _poll_when_due(self) -> None:
        self._last_desired = self._desired()._replace(reason="", faults=frozenset())
        loop, poll_twice = asyncio.get_running_loop(), False
        due = loop.time() + random.uniform(0, min(SPREAD_AT_START, self._options.every))
        while True:
            changed, desired = self._handle.next_change(), self._desired()
            if desired != self._last_desired:
                delay = 0 if desired.faults - self._last_desired.faults else random.uniform(0, SPREAD)
                due, poll_twice = min(due, loop.time() + delay), True
                self._last_desired = desired
            if loop.time() < due:
                await set_or_after(changed, due - loop.time())
                continue
            pause = await self._poll()
            if (poll_twice or self._last_desired != desired) and not self._failures:
                pause, poll_twice = min(pause, SECOND_POLL), False
            due = loop.time() + pause * random.uniform(0.5, 1.5)

    async def may_repair(self, attempt: RepairAttempt) -> Decision:
        if not self._handle.notes:
            return Refused("Slurm has not been asked yet")
        try:
            jobs = await self._controller.jobs()
            return drains.may_repair(await self._read_node(), jobs)
        except SlurmError as error:
            return Refused(str(error))

    async def count_jobs(self, *, changed: bool) -> JobCount:
        return await self._job_counter.count(changed)

    async def reboot(self, attempt: RepairAttempt) -> None:
        if isinstance(answer := await self.may_repair(attempt), Refused):
            raise RepairError(f"no reboot: {answer.reason}")
        if self._handle.settings.observing:  # a reload came meanwhile
            raise RepairError("no reboot: nothing is repaired in observe mode")
        try:
            await self._controller.reboot()  # the drain's reason stays, with its mark
        except SlurmError as error:
            raise RepairError(f"no reboot: {error}") from None

    def _desired(self) -> DesiredState:
        settings, verdict = self._handle.settings, self._handle.verdict
        comment = comments.of_verdict(verdict)
        if comments.cause_of(comment) == comments.cause_of(self._last_desired.comment):
            comment = self._last_desired.comment
        if settings.observing:
            return DesiredState(observing=True, comment=comment)
        reason = drains.drain_reason(verdict, settings.deep_checks)
        # A message's figures change with every round, which is no news to Slurm.
        stops = [(fault.check, fault.subject, fault.code) for fault in verdict.faults if fault.stops_work]
        cause = (stops[0], drains.MARK in reason) if stops else reason
        if cause != self._reason[0]:
            self._reason = cause, reason
        own = frozenset((fault.check, fault.subject, fault.code) for fault in policy.disruptions(verdict))
        pending = verdict.starting or verdict.maintenance
        labels = {} if not self._options.features else None if pending else self._handle.labels()
        wanted = None if labels is None else features.of_labels(labels)
        return DesiredState(self._reason[1], own, wanted, comment=comment)

    async def _read_node(self) -> SlurmNode:
        node, handle = await self._controller.node(), self._handle
        return ownership.adopt_by_traces(node, handle.settings.socket, drained=handle.notes.get(DRAINED, False))

    async def _poll(self) -> float:
        """Reads the node from Slurm, and corrects what differs. Returns the seconds until the next poll."""
        every, fresh = self._options.every, self._handle.has_fresh_results()
        try:
            node = await self._read_node()
            await self._update(node)
        except SlurmError as error:
            self._failures += 1
            if self._failures == 1:
                await self._handle.record_event("slurm-trouble", one_line(f"{error}; trying again"))
            return backoff(self._failures - 1, 1, every / 4 if self._desired().faults else every)
        if self._failures:
            self._failures = 0
            await self._handle.record_event("slurm-reached", "Slurm answers again")
        desired = self._desired()
        self._quick_polls = self._quick_polls + 1 if desired.reason and drains.may_return(node) else 0
        if self._quick_polls:
            return min(1 + self._quick_polls / 10, every / 4)
        to_resume = ownership.is_ours(node) and not desired.reason
        if to_resume and not fresh:
            return min(SECOND_POLL, every / 4)
        return every / 4 if desired.faults or to_resume or self._reservation.active else every

    async def _update(self, node: SlurmNode) -> None:
        handle = self._handle
        await self._inherit_drain(node)
        await self._reservation.follow(node)
        desired = self._last_desired = self._desired()  # it may be newer than the one that woke us
        step = drains.lift(node) if desired.observing else self._choose_step(node, desired.reason)
        if step.changes:
            await self._controller.update(*step.changes)
        await self._remember_drain(step.leaves_our_drain(node))
        if step.changes and step.why:
            await handle.record_event("slurm-drained" if desired.reason else "slurm-resumed", step.why)
        if self._options.evict and policy.evictions(handle.verdict) and (node.out or step.changes):
            await self._evictor.evict(node)
        if (wanted := desired.features) is not None and features.changes(node, wanted):
            if step.changes:  # time has passed, and the site's own features must be current
                node = await self._controller.node()
            if changes := features.changes(node, wanted):
                await self._controller.update(*changes)
                await handle.record_event("slurm-features", f"set the features: {', '.join(wanted) or 'none'}")
        await self._update_comment(desired.comment)

    def _choose_step(self, node: SlurmNode, reason: str) -> DrainStep:
        handle = self._handle
        unexplained = not handle.notes or drains.has_agent_fault(handle.verdict, drains.INHERITED)
        if unexplained and drains.is_marked(node):
            return DrainStep("", drains.restore_drain(node))
        # A stored verdict resumes nothing: since it was stored, a hook may have drained for a new fault.
        return drains.decide(node, reason) if reason or handle.has_fresh_results() else DrainStep("")

    async def _remember_drain(self, drained: bool) -> None:
        """Stores whether the drain is ours, since Slurm may overwrite its reason while the node reboots."""
        handle = self._handle
        ownership.remember(handle.settings.socket, drained)
        if handle.notes and handle.notes.get(DRAINED) != drained:  # no notes: we still wait for the mirror
            handle.notes[DRAINED] = drained
            await handle.save_notes()

    async def _update_comment(self, wanted: str) -> None:
        if not (wanted or self._may_have_comment):
            return
        if changes := comments.changes(await self._controller.comment(), wanted):
            await self._controller.update(*changes)
        self._may_have_comment = bool(wanted)

    async def _inherit_drain(self, node: SlurmNode) -> None:
        """Opens a fault for a marked drain that is older than the agent's state, and clears it at a resume."""
        handle, verdict = self._handle, self._handle.verdict
        resumed = not node.out and handle.notes.get(DRAINED, True)  # and not by our own observe mode
        if drains.has_agent_fault(verdict, drains.INHERITED) and resumed:
            await handle.clear_fault(drains.INHERITED, "an operator resumed the node in Slurm")
        if handle.notes or drains.has_agent_fault(verdict, MIRROR_UNREAD):
            return
        handle.notes["seen"] = True
        if drains.is_marked(node):
            was = node.reason.removeprefix(ownership.PREFIX).partition(drains.MARK)[0].strip()
            message = f"the agent's state was lost while the node was drained for: {was}"
            await handle.open_fault(drains.INHERITED, message)
        else:
            await handle.save_notes()
