"""One run of the tests, or a burn-in of many rounds, with or without an agent."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial

from nodevet import policy
from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import CheckPool
from nodevet.agent.testing.reporting import ReportBuilder
from nodevet.checks import unknown
from nodevet.checks.active.base import ActiveTest
from nodevet.checks.active.gpus import TargetGpu, find_gpus
from nodevet.host import Host, Hung, Unreadable
from nodevet.host.workload import HOT, Workload
from nodevet.model import ActiveTestProgress, Subject

OnProgress = Callable[[ActiveTestProgress], object]
UNPLANNED = 10.0  # seconds that are shown for a test which has no plan, and has not run yet
PLANNING = 40.0  # seconds that a test may take to say what it would do
LONGEST_SUSTAIN = 600.0  # seconds; by then a GPU is as hot as it gets, and the other tests want their turn
SHORTEST_ROUND = 1.0  # seconds
log = logging.getLogger(__name__)


class ActiveTestSession:
    def __init__(
        self,
        pool: CheckPool,
        ledger: Ledger,
        host: Host,
        names: Sequence[str],
        workload: Workload,
        on_progress: OnProgress,
    ) -> None:
        self.report = ReportBuilder(ledger.plan.node, names)
        self._pool = pool
        self._ledger = ledger
        self._host = host
        self._names = names
        self._workload = workload
        self._on_progress = on_progress
        self._planning = self._new_round(workload)  # so that all plans share one list of the GPUs

    async def plan(self, sustain: float = 0.0) -> dict[str, float]:
        """The seconds that each test should take. One with 0 will load nothing."""
        self._planning.workload = self._workload._replace(sustain=sustain)
        return {name: await self._plan_test(name) for name in self._names}

    async def list_gpus(self) -> Sequence[TargetGpu]:
        """The GPUs that are to be tested. If they can't be listed, each test that needs them says so."""
        with contextlib.suppress(Unreadable, Hung, OSError):
            gpus = await find_gpus(self._planning)
            self._pool.comparer.gpus = {gpu.subject: gpu.device for gpu in gpus}
            return gpus
        return ()

    async def run(self, seconds: float = 0.0) -> None:
        """Runs each test once, and then round after round until `seconds` have passed."""
        loop, short = asyncio.get_running_loop(), await self.plan()
        # Each second of sustained load adds this much to a round, as several tests may keep one up.
        growth = (
            (sum((await self.plan(LONGEST_SUSTAIN)).values()) - sum(short.values())) / LONGEST_SUSTAIN if seconds else 0
        )
        began, total, done, sustain = loop.time(), max(seconds, sum(short.values())), 0.0, 0.0
        while True:
            round_began, spare = loop.time(), seconds - (loop.time() - began) - sum(short.values())
            least = min(sustain, HOT)  # or the last round's numbers would compare with no other round's or node's
            sustain = max(min(spare / growth, LONGEST_SUSTAIN), least) if growth > 0 else 0.0
            for name, planned in (await self.plan(sustain) if sustain else short).items():
                if planned:
                    self._on_progress(ActiveTestProgress(doing=name, done=done, step=planned, planned=total))
                await self._run_test(name, sustain)
                done = min(loop.time() - began, total) if seconds else done + planned
            if not self.report.has_judged or loop.time() - began >= seconds:
                return
            await asyncio.sleep(round_began + SHORTEST_ROUND - loop.time())

    async def refuse(self, reason: str) -> None:
        """Makes each test that would load anything `unknown`, in place of running it."""
        for name, planned in (await self.plan()).items():
            if planned:
                findings = [unknown(Subject.NODE, reason)]
                await self._ledger.apply(partial(policy.observe, report=policy.CheckReport(name, findings)))
                self.report.add(name, self._ledger.plan.checks[name], findings, ())
            else:
                await self._run_test(name, 0.0)

    async def _run_test(self, name: str, sustain: float) -> None:
        if not (runner := self._pool.runners.get(name)) or not runner.check.deep:  # a reload came meanwhile
            return
        check, sustain = runner.check, sustain if isinstance(runner.check, ActiveTest) else 0.0
        before = self._pool.comparer.measurements.of_check(name).latest
        try:
            # A fault that shows in one round of a burn-in is not mended by the next round's pass.
            findings = await runner.run(
                self._new_round(self._workload._replace(sustain=sustain)), self.report.problems_of(name)
            )
        finally:
            runner.release()
        latest = self._pool.comparer.measurements.of_check(name).latest
        old = set(map(id, before))  # a GPU that was left out keeps its measurements, which are not of this run
        self.report.add(name, check, findings, [each for each in latest if id(each) not in old])

    async def _plan_test(self, name: str) -> float:
        if not (runner := self._pool.runners.get(name)):
            return 0.0
        if not isinstance(runner.check, ActiveTest):
            result = self._ledger.record.results.get(name)
            return result.summary.duration_ms / 1000 or UNPLANNED if result else UNPLANNED
        try:
            async with asyncio.timeout(PLANNING):
                return await runner.check.planned_seconds(self._planning.within(PLANNING))
        except Exception:  # its run will say what is wrong, and may load the node after all
            log.debug("%s has no plan", name, exc_info=True)
            return UNPLANNED

    def _new_round(self, workload: Workload) -> Host:
        host = self._host.new_round()
        host.workload = workload
        return host
