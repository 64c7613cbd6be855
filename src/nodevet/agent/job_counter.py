"""Keeps the verdict's count of running jobs current, while the node is in maintenance."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from nodevet.agent.core import Agent
from nodevet.agent.handle import Scheduler
from nodevet.model import Decision, EventType, Granted, JobCount, JobCountState, Maintenance, Mode, Refused
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after

# All in seconds. A whole cluster may enter maintenance at once, so the pauses grow, and each is spread at random.
SPREAD = 1.0, 3.0  # before asking a scheduler, which has usually been told of the maintenance by then
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 30.0
STEADY_PAUSE = 60.0  # when nobody can be waiting for the next count
_LEAST_IDLE_FIRST = JobCountState.RUNNING, JobCountState.UNKNOWN, JobCountState.COUNTING, JobCountState.IDLE
log = logging.getLogger(__name__)


class JobCounter:
    """Asks the schedulers for their jobs, or counts what the node itself shows if there is none."""

    def __init__(self, agent: Agent, schedulers: Callable[[], Sequence[Scheduler]]) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._schedulers = schedulers

    def conditions(self) -> object:
        """What a count depends on. When this changes, the `loops` must be made anew."""
        settings = self._agent.settings
        return self._ledger.verdict.maintenance, settings.agent.mode, settings.schedulers, self._agent.withdrawn

    def loops(self) -> list[Callable[[], Awaitable[None]]]:
        if not (maintenance := self._ledger.verdict.maintenance):
            return []
        job_ended = asyncio.Event()
        return [partial(self._keep_counting, maintenance, job_ended), partial(self._notice_job_ends, job_ended)]

    async def _notice_job_ends(self, job_ended: asyncio.Event) -> None:
        async for event in self._ledger.events(self._ledger.journal.published):
            if event.type is EventType.JOB:
                job_ended.set()

    async def _keep_counting(self, maintenance: Maintenance, job_ended: asyncio.Event) -> None:
        await self._ledger.set_job_count(maintenance, JobCount())
        changed, repeats = True, 0
        while True:
            if changed and self._agent.settings.schedulers:
                await asyncio.sleep(random.uniform(*SPREAD))
            job_ended.clear()
            jobs = await self._count(changed)
            if isinstance(answer := self._keeps_jobs_out(maintenance), Refused):
                jobs = replace(jobs, state=JobCountState.ADMITTING, count=jobs.count or None, reason=answer.reason)
            await self._ledger.set_job_count(maintenance, jobs)
            if jobs.state in (JobCountState.IDLE, JobCountState.ADMITTING):
                await asyncio.sleep(STEADY_PAUSE * random.uniform(0.75, 1.25))
            else:
                repeats = 0 if changed else repeats + 1
                await set_or_after(job_ended, backoff(repeats, FIRST_PAUSE, self._longest_pause(), jitter=0.3))
            changed = job_ended.is_set()
            if changed and not self._agent.settings.schedulers:
                await asyncio.sleep(SPREAD[0])  # a guard reports its job's end before it exits

    async def _count(self, changed: bool) -> JobCount:
        settings = self._agent.settings
        try:
            if not settings.schedulers:
                from nodevet.agent.local_jobs import count_local_jobs  # the idle agent does without it

                return await count_local_jobs(self._agent.host, settings)
            counts = [await scheduler.count_jobs(changed=changed) for scheduler in self._schedulers()]
        except Exception as error:  # not even a bug may leave an old count standing
            log.exception("counting the jobs failed")
            return JobCount.unknown("", f"counting failed: {error!r}")
        return _add_up(counts) if counts else JobCount()

    def _keeps_jobs_out(self, maintenance: Maintenance) -> Decision:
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
    first = min(counts, key=lambda each: _LEAST_IDLE_FIRST.index(each.state))
    total = sum(each.count or 0 for each in counts)
    return replace(first, count=total or first.count, counted=" and ".join(each.counted for each in counts))
