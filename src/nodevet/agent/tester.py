"""Runs the agent's tests under a hold, for whoever asks."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from nodevet import policy
from nodevet.agent.runner import select_tests
from nodevet.api.serving.callers import Caller
from nodevet.checks.active.base import ActiveTest
from nodevet.errors import BadInput, NoAnswer
from nodevet.host import Hung, allocation
from nodevet.host.workload import Workload
from nodevet.model import ActiveTestProgress, ActiveTestReport, HoldKind, Severity

if TYPE_CHECKING:
    from nodevet.agent.core import Agent
    from nodevet.agent.testing.session import ActiveTestSession

LONGEST = 30 * 86400  # seconds of a burn-in


class Tester:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._one_at_a_time = asyncio.Lock()
        self._callers: set[asyncio.Task[object]] = set()

    @property
    def busy(self) -> bool:
        """Whether a run is under way, or waits for its turn."""
        return bool(self._callers)

    async def run(
        self,
        names: Collection[str] = (),
        *,
        by: str,
        reason: str,
        seconds: float = 0,
        gpus: Collection[str] | None = None,
        gives_way: bool = False,
        recheck: bool = True,
        on_progress: Callable[[ActiveTestProgress], object] = lambda progress: None,
    ) -> ActiveTestReport:
        """Runs these tests, or all, and has their faults opened and cleared. `seconds` makes it a burn-in.

        With `gives_way`, it raises `HoldLost` when work arrives. With `recheck`, the quick checks run afterwards.
        """
        from nodevet.agent.holds import HoldLost
        from nodevet.agent.testing.session import ActiveTestSession

        agent, chosen = self._agent, select_tests(self._agent.settings.checks, names)
        if not 0 <= seconds <= LONGEST:
            raise BadInput("a burn-in may last up to 30 days")
        workload = Workload(gpus=None if gpus is None else frozenset(gpus))

        def tell(waiting_for: str) -> None:
            on_progress(ActiveTestProgress(doing=waiting_for))

        task = asyncio.current_task()
        assert task
        self._callers.add(task)
        try:
            if self._one_at_a_time.locked():
                tell("another run of the tests has not ended yet")
            async with self._one_at_a_time:
                session = ActiveTestSession(agent.pool, agent.ledger, agent.host, chosen, workload, on_progress)
                if not (loading := [name for name, planned in (await session.plan()).items() if planned]):
                    await session.run()
                    return session.report.build()
                tests = [agent.settings.checks.get(name) for name in loading]
                narrow = all(isinstance(test, ActiveTest) and test.only_given_gpus for test in tests)
                subjects = gpus if gpus and narrow else ()
                try:
                    async with agent.holds.take(
                        HoldKind.TEST, by, reason, subjects=subjects, gives_way=gives_way, on_wait=tell
                    ):
                        await self._run_held(session, seconds, recheck)
                except HoldLost as lost:
                    if gives_way:
                        raise
                    session.report.cut_short(f"the tests gave way: {lost}")
                return session.report.build()
        finally:
            self._callers.discard(task)

    async def name_caller(self, caller: Caller) -> str:
        """The name of an operator who asks for tests. It refuses one in a job, for whose end the tests would wait."""
        from nodevet.host import job_probes

        caller.require_operator("run tests")
        marks = [] if allocation.in_job() else [*allocation.JOB_MARKS]  # an agent in a job doesn't count that job
        with contextlib.suppress(OSError, Hung):
            host = self._agent.host.new_round().within(5)
            if await host.probe("a caller's job", job_probes.is_in_job, caller.pid, marks):
                advice = "in a job, use `nodevet test`, with no sudo"
                raise BadInput(f"the tests would wait for the job that asks for them; {advice}")
        return await caller.name()

    async def run_for_gate(self, names: Collection[str], caller: Caller) -> None:
        """Runs tests for a caller who gets only the verdict, and raises `NoAnswer` if that would look like a pass."""
        from nodevet.agent.testing.reporting import find_hidden_doubt

        report = await self.run(names, by=await self.name_caller(caller), reason="asked for", recheck=False)
        checks = self._agent.settings.checks
        if policy.may_start(self._agent.ledger.verdict) and (doubt := find_hidden_doubt(report, checks)):
            raise NoAnswer(doubt)

    async def _run_held(self, session: "ActiveTestSession", seconds: float, recheck: bool) -> None:
        pool, ledger = self._agent.pool, self._agent.ledger
        before = {(f.subject, f.code) for f in ledger.verdict.faults if f.severity is Severity.CRITICAL}
        await session.run(seconds)
        if recheck:
            pool.refresh()  # what the load has broken must be known before work is let in
        await pool.catch_up()
        critical = [f for f in ledger.verdict.faults if f.severity is Severity.CRITICAL and not f.silenced]
        session.report.add_faults(f for f in critical if (f.subject, f.code) not in before and not f.shared)
        session.report.note_other_faults(f for f in critical if f.stops_work)

    async def stop(self) -> None:
        """Ends every run, and waits until its programs have had their SIGTERM."""
        for task in self._callers:
            if not task.cancelling():  # a second cancellation would cut that short
                task.cancel()
        with contextlib.suppress(ValueError):
            await asyncio.wait(self._callers)
