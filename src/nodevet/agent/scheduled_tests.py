"""Starts the tests that nobody asks for: to verify a repair, to look into a warning, and on an idle node."""

import asyncio
import random
import time
import zlib
from datetime import UTC, datetime
from typing import Any

from nodevet.agent.core import Agent
from nodevet.agent.holds import HoldLost
from nodevet.agent.job_counter import JobCounter
from nodevet.agent.mirror import Mirror
from nodevet.agent.new_node import NewNodeCheck
from nodevet.api.fleet import Disruption
from nodevet.checks.gpu.options import GpuOptions
from nodevet.errors import BadInput
from nodevet.model import AGENT, ActiveTestProgress
from nodevet.policy import returning, suspicion
from nodevet.policy.due_tests import DueTests, find_due_tests, may_test, seconds_until_periodic
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after

RETRIES = 3  # of a test that could not tell. The pause begins at `retry_after`, and doubles
# All in seconds.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0  # between tries of a run that is still due
RECONSIDER_EVERY = 5.0  # while a run waits for jobs
LONGEST_SLEEP = 3600.0  # as the wall clock may be set
SPREAD_OVER = 3600.0


class ScheduledTests:
    """Runs what is due. That follows from the stored record, so a run that a restart cut short begins again."""

    def __init__(self, agent: Agent, mirror: Mirror) -> None:
        self.new_node = NewNodeCheck(agent, mirror)
        self._agent = agent
        self._ledger = agent.ledger
        self._counter = JobCounter(agent, lambda: agent.holds.schedulers)
        self._tried: DueTests | None = None  # the latest run for a fault
        self._repeats = 0  # of that run
        self._next_try = 0.0  # this and the other times are monotonic
        self._retries = 0
        self._retry_at: float | None = None
        self._idle_since: float | None = None
        self._next_look = 0.0  # at whether the node is idle

    async def run(self) -> None:
        await self.new_node.settle()
        while True:
            changed, pause = self._ledger.next_change(), None
            if may_test(self._ledger.record):
                pauses = await self._test_for_faults(), await self._test_periodically()
                pause = min((each for each in pauses if each is not None), default=None)
            await set_or_after(changed, None if pause is None else min(max(pause, 0.01), LONGEST_SLEEP))

    def _find_due(self, *, retry: bool) -> DueTests | None:
        return find_due_tests(
            self._ledger.record, self._ledger.plan, by_device=self._agent.holds.by_device, retry=retry
        )

    async def _test_for_faults(self) -> float | None:
        """Makes the run that the faults wait for, if its time has come. Returns the seconds until the next look."""
        now = time.monotonic()
        if not (due := self._find_due(retry=True)):
            self._tried, self._retry_at, self._retries = None, None, 0
            # A warning that comes again asks for another test, with no event.
            return LONGEST_PAUSE if any(map(suspicion.asks_for_test, self._ledger.record.faults.values())) else None
        if not due.again:
            self._retry_at, self._retries = None, 0
        elif self._retries >= RETRIES:
            await self._ledger.apply(returning.give_up_on_broken_tests)
        elif self._retry_at is None:
            self._retry_at = now + self._agent.settings.tests.retry_after * 2**self._retries
        retry = not due.again or (self._retry_at is not None and now >= self._retry_at)
        if not (due := self._find_due(retry=retry)):
            self._tried = None
            return LONGEST_PAUSE if self._retry_at is None else self._retry_at - now
        if due == self._tried and now < self._next_try:
            return self._next_try - now
        if due.gpus and await self._narrow(due):
            return 0
        self._repeats = self._repeats + 1 if due == self._tried else 0
        self._tried = due
        if (not due.gives_way or await self._is_idle()) and await self._run_for_faults(due) and due.again:
            self._retry_at, self._retries = None, self._retries + 1
        self._next_try = time.monotonic() + backoff(self._repeats, FIRST_PAUSE, LONGEST_PAUSE, jitter=0.2)
        return 0

    async def _narrow(self, due: DueTests) -> bool:
        """Drops the tests of the rest of the node from what single GPUs wait for. Returns whether there were any."""
        faults = self._ledger.record.faults
        kept = {*self._ledger.plan.gpu_tests, *(check for key in due.faults for check in faults[key].findings)}
        if due.names <= kept:
            return False
        await self._ledger.apply(returning.narrow_to_gpu_tests)
        return True

    async def _run_for_faults(self, due: DueTests) -> bool:
        # A GPU's cooling shows only under a load as long as the one that raised the warning.
        spans = (check.lags_for for check in self._agent.settings.checks.values() if isinstance(check, GpuOptions))
        seconds = max(spans, default=0) if due.sustained else 0
        return await self._run(due, reason=due.reason, seconds=seconds, gpus=due.gpus, gives_way=due.gives_way)

    async def _test_periodically(self) -> float | None:
        """Tests the node if that is due, and it has been idle for long enough. Returns the seconds to the next look."""
        agent, record, options = self._agent, self._ledger.record, self._agent.settings.tests
        left = options.every and seconds_until_periodic(record, self._ledger.plan, datetime.now(UTC), options.every)
        if not options.every or left is None or left > 0 or not may_test(record):
            self._idle_since = None
            return left if left and left > 0 else None
        interval = min(options.idle_for, options.every / 4)
        if (now := time.monotonic()) < self._next_look <= now + 2 * interval:
            return self._next_look - now
        self._next_look = now + interval * random.uniform(0.75, 1.25)
        if not await self._is_idle():
            self._idle_since = None
            return 0
        self._idle_since = max(self._idle_since or now, agent.holds.admitted.settled_at(()))
        if (start := self._idle_since + interval + self._stagger(options.every)) > now:
            self._next_look = min(self._next_look, start)
        elif await agent.permit(Disruption.TEST):
            await self._run(None, reason="the periodic tests", gives_way=True)
            self._idle_since = None
        return 0

    def _stagger(self, every: float) -> float:
        """Seconds that this node waits longer, so that the nodes of a large job that ends don't all begin at once."""
        if self._agent.settings.fleet:  # the hub limits them
            return 0.0
        return zlib.crc32(self._ledger.plan.node.encode()) / 2**32 * min(every / 4, SPREAD_OVER)

    async def _is_idle(self) -> bool:
        """A first look, which spares a busy node the planning of the tests. The hold looks again."""
        from nodevet.agent.busy_gpus import find_busy_gpus

        if self._agent.tester.busy or (await self._counter.count(changed=False)).count != 0:
            return False
        return not await find_busy_gpus(self._agent, ())

    async def _run(self, due: DueTests | None, **how: Any) -> bool:
        """Runs the tests that are due, or all. Returns whether they came to their end."""
        began = False

        def note_progress(progress: ActiveTestProgress) -> None:
            nonlocal began
            began = began or bool(progress.step)

        names = sorted(due.names) if due else ()
        task = asyncio.create_task(self._agent.tester.run(names, by=AGENT, on_progress=note_progress, **how))
        try:
            while not task.done():
                changed = asyncio.create_task(self._ledger.next_change().wait())
                try:
                    if self._ledger.record.maintenance or not (began or self._is_still_due(due)):
                        return False
                    await asyncio.wait([task, changed], timeout=RECONSIDER_EVERY, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    changed.cancel()
            return not task.cancelled() and bool(task.result())
        except (HoldLost, BadInput):  # work has come, or a reload has removed a test
            return False
        finally:
            if not (task.done() or task.cancelling()):
                task.cancel()
            await asyncio.wait([task])

    def _is_still_due(self, due: DueTests | None) -> bool:
        """Whether a run that has not begun is still the right one. An operator may have cleared its fault."""
        if not due:
            return True
        options = (self._find_due(retry=True), self._find_due(retry=False))
        return any(now and now._replace(names=due.names, again=due.again) == due for now in options)
