"""Counts the node's jobs for a hold, and keeps the verdict's count current while the node is in maintenance."""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nodevet.agent.handle import GpuWithholder, Scheduler
from nodevet.model import Decision, EventType, Granted, Hold, HoldKind, JobCount, JobCountState, Mode, Refused
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after

if TYPE_CHECKING:
    from nodevet.agent.core import Agent

# All in seconds. A whole cluster may enter maintenance at once, so the pauses grow, and each is spread at random.
SPREAD = 1.0, 3.0  # before asking a scheduler, which has usually been told of the hold by then
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 30.0
STEADY_PAUSE = 60.0  # when nobody can be waiting for the next count
WATCH_PAUSE = 10.0  # between questions to a scheduler during a test that gives way; most jobs ask a gate first
_LEAST_IDLE_FIRST = JobCountState.RUNNING, JobCountState.UNKNOWN, JobCountState.COUNTING, JobCountState.IDLE
log = logging.getLogger(__name__)


class JobCounter:
    """Asks the schedulers for their jobs, or counts what the node itself shows if there is none.

    Given `subjects`, it counts only the jobs that may use those GPUs.
    """

    def __init__(self, agent: "Agent", schedulers: Callable[[], Sequence[Scheduler]]) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._schedulers = schedulers

    def conditions(self) -> object:
        """What a maintenance's count depends on. When this changes, the `loops` must be made anew."""
        agent, maintenance = self._agent, self._ledger.verdict.maintenance
        at_work = maintenance and agent.holds.at_work
        return maintenance, at_work, agent.settings.agent.mode, agent.settings.schedulers, agent.withdrawn

    def loops(self) -> list[Callable[[], Awaitable[None]]]:
        holds = self._ledger.verdict.holds
        return [partial(self._keep_counting, hold) for hold in holds if hold.kind is HoldKind.MAINTENANCE]

    async def count(self, subjects: Collection[str] = (), *, changed: bool = True) -> JobCount:
        """One count. It is 0 also if new jobs are not kept out; then its state is not `idle`."""
        jobs = await self._count_jobs(subjects, changed)
        if jobs.count == 0 and (workers := self._agent.holds.admitted.count_workers(subjects)):
            return JobCount.of(workers, "Ray workers", kept_out=True)  # which no scheduler has started
        return jobs

    async def _count_jobs(self, subjects: Collection[str], changed: bool) -> JobCount:
        agent = self._agent
        try:
            if not agent.settings.schedulers:
                from nodevet.agent.local_jobs import count_local_jobs  # the idle agent does without it

                return await count_local_jobs(agent.host, agent.settings, agent.holds.admitted, subjects)
            counts = [
                await each.count_jobs_on(subjects)
                if subjects and isinstance(each, GpuWithholder)
                else await each.count_jobs(changed=changed)
                for each in self._schedulers()
            ]
        except Exception as error:  # not even a bug may leave an old count standing
            log.exception("counting the jobs failed")
            return JobCount.unknown("", f"counting failed: {error!r}")
        return _add_up(counts) if counts else JobCount()

    async def counts(self, subjects: Collection[str] = (), *, steady: bool = False) -> AsyncGenerator[JobCount, None]:
        """Yields counts for ever: soon after a job has ended, and otherwise ever less often, or at a `steady` rate."""
        job_ended, changed, repeats = asyncio.Event(), True, 0
        listener = asyncio.create_task(self._notice_job_ends(job_ended))
        try:
            while True:
                if changed and self._agent.settings.schedulers:
                    await asyncio.sleep(random.uniform(*SPREAD))
                job_ended.clear()
                yield (jobs := await self.count(subjects, changed=changed))
                if steady or jobs.state is JobCountState.IDLE:
                    await asyncio.sleep(STEADY_PAUSE * random.uniform(0.75, 1.25))
                else:
                    repeats = 0 if changed else repeats + 1
                    await set_or_after(job_ended, backoff(repeats, FIRST_PAUSE, self._longest_pause(), jitter=0.3))
                changed = job_ended.is_set()
                if changed and not self._agent.settings.schedulers:
                    await asyncio.sleep(SPREAD[0])  # a guard reports its job's end before it exits
        finally:
            listener.cancel()

    async def next_job(self, subjects: Collection[str]) -> JobCount:
        """Waits until an idle node is no longer known to be so, and returns that count."""
        while True:
            pause = WATCH_PAUSE if self._agent.settings.schedulers else min(self._longest_pause(), WATCH_PAUSE)
            await asyncio.sleep(pause * random.uniform(0.75, 1.25))
            if (jobs := await self.count(subjects, changed=False)).count != 0:
                return jobs

    async def _notice_job_ends(self, job_ended: asyncio.Event) -> None:
        async for event in self._ledger.events(self._ledger.journal.published):
            if event.type is EventType.JOB:
                job_ended.set()

    async def _keep_counting(self, maintenance: Hold) -> None:
        if kind := self._agent.holds.at_work:  # nobody may begin to work on the hardware yet
            busy = JobCount(state=JobCountState.RUNNING, reason=f"a {kind} is under way")
            await self._ledger.set_job_count(maintenance, busy)
            await asyncio.Event().wait()
        await self._ledger.set_job_count(maintenance, JobCount())
        answer = self._keeps_jobs_out(maintenance)
        async with contextlib.aclosing(self.counts(steady=not answer)) as counts:
            async for jobs in counts:
                reason = answer.reason if isinstance(answer, Refused) else ""
                await self._ledger.set_job_count(maintenance, jobs.as_shown(admitting=not answer, reason=reason))

    def _keeps_jobs_out(self, maintenance: Hold) -> Decision:
        if self._agent.settings.agent.mode is Mode.OBSERVE:
            return Refused("observe mode keeps no job out")
        if maintenance.admits_jobs:
            return Refused("the scheduler's reservation lets its own jobs in")
        if self._agent.withdrawn and self._agent.settings.schedulers:
            return Refused("the agent is withdrawn from the scheduler")
        return Granted()

    def _longest_pause(self) -> float:
        settings = self._agent.settings
        if settings.schedulers:
            return LONGEST_PAUSE
        return settings.repair.every if settings.repair and settings.repair.idle_command else FIRST_PAUSE


def _add_up(counts: Sequence[JobCount]) -> JobCount:
    """One count for several schedulers. The node is idle only if each of them says so."""
    first = min(counts, key=lambda each: (_LEAST_IDLE_FIRST.index(each.state), each.count == 0))
    total = sum(each.count or 0 for each in counts)
    return replace(first, count=total or first.count, counted=" and ".join(each.counted for each in counts))
