"""Tests all the nodes of a job: each alone, then against each other, then in pairs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.testing.ordering import give_order, list_broken
from nodevet.jobs.testing.orders import CheckSettings, FindLinks, Finish, PairLink, TestAlone
from nodevet.jobs.testing.pair_report import report_pairs, report_whole
from nodevet.jobs.testing.pairs import PairRounds
from nodevet.jobs.testing.peers import compare_with_peers
from nodevet.jobs.testing.planning import LinkWork, plan_pairs, plan_scripts
from nodevet.jobs.testing.rating import Ratings, reconcile
from nodevet.model import ActiveTestProgress, ActiveTestReport, Outcome, Untested
from nodevet.policy.pairing import count_healthy_rounds
from nodevet.policy.pairing_trials import PairOutcome
from nodevet.policy.plan import KnownCheck

OWN_TESTS_SHOWN = 120.0  # seconds on the progress bar; a node tells nothing until it has finished
PAIRS_SHOWN = 30.0


class AllocationTest:
    """One run. `leaves` gives each node's leaf switch, where that is known."""

    def __init__(
        self,
        nodes: JobNodes,
        leaves: Mapping[str, str],
        names: Sequence[str] = (),
        *,
        brief: bool = False,
        on_progress: Callable[[ActiveTestProgress], object] = lambda progress: None,
    ) -> None:
        self.ratings = Ratings({})
        self.in_pairs = ActiveTestReport()  # that part of the report
        self._nodes = nodes
        self._leaves = leaves
        self._names = tuple(names)
        self._brief = brief
        self._on_progress = on_progress
        self._checks: dict[str, Mapping[str, KnownCheck]] = {}  # by node
        self._has_scripts = False  # which a preflight runs last
        self._began = time.monotonic()

    def run(self, seconds: float = 0.0) -> ActiveTestReport:
        """`seconds` makes the nodes' own tests a burn-in. Raises `BadInput` for a mistake that a node finds."""
        if not self._brief:  # or one node's mistake would show only after the others' burn-in, and waste it
            give_order(self._nodes, CheckSettings(self._names))
        self._show("each node's own tests", seconds or OWN_TESTS_SHOWN, PAIRS_SHOWN)
        report = self._test_alone(TestAlone(self._names, self._brief, seconds))
        if not self._stops_job(report):
            self.in_pairs = ActiveTestReport.of_all(list(self._run_pairs()))
            report = ActiveTestReport.of_all([report, self.in_pairs])
        if self._has_scripts and not self._stops_job(report):
            scripts = self._test_alone(TestAlone(brief=True, scripts_within=self._time_for_scripts()))
            report = ActiveTestReport.of_all([report, scripts])
        return reconcile(report)

    def _test_alone(self, order: TestAlone) -> ActiveTestReport:
        def repeat(checks: tuple[str, ...]) -> TestAlone:
            self._show("the suspects, a second time", order.seconds or OWN_TESTS_SHOWN)
            if order.seconds:  # only the whole burn-in gives numbers that compare with the first
                return order
            return replace(order, names=checks, scripts_within=order.scripts_within and self._time_for_scripts())

        replies = give_order(self._nodes, order)
        self._checks |= {node: reply.checks for node, reply in replies.items() if reply.checks}
        self.ratings = Ratings(self._checks)
        self._has_scripts = any(reply.has_scripts for reply in replies.values())
        missing = list_broken({node: reply.broke for node, reply in replies.items()}, "deep")
        own = [reply.report for reply in replies.values() if reply.report]
        report = ActiveTestReport.of_all([ActiveTestReport(nodes=tuple(self._nodes.names), untested=missing), *own])
        return compare_with_peers(self._nodes, report, self.ratings, repeat)

    def _stops_job(self, report: ActiveTestReport) -> bool:
        """Whether a preflight has its answer already."""
        return self._brief and any(map(self.ratings.stops_jobs, report.problems))

    def _time_for_scripts(self) -> float:
        return plan_scripts(time.monotonic() - self._began)

    def _run_pairs(self) -> Iterator[ActiveTestReport]:
        if len(self._nodes.names) < 2:
            yield ActiveTestReport(notes=("the allocation has one node, so there are no pairs",))
            return
        self._show("what can be tested in pairs")
        members: dict[PairLink, list[str]] = defaultdict(list)
        for node, reply in give_order(self._nodes, FindLinks(self._names, self._brief)).items():
            untested = (*reply.untested, *list_broken({node: reply.broke}, "pairs"))
            yield ActiveTestReport(untested=untested, notes=reply.notes)
            for link in reply.links:
                members[link].append(node)
        work = {
            link: LinkWork(own, count_healthy_rounds(own, self._leaves)) for link, own in members.items() if own[1:]
        }
        plan = plan_pairs(work, brief=self._brief, has_scripts=self._has_scripts)
        for link in (link for link in members if link not in plan.links):
            why = "it does not fit into a preflight" if link in work else f"no other node has the same ({link.setup})"
            yield ActiveTestReport(untested=tuple(_skipped(node, link, why) for node in members[link]))
        left = plan.seconds
        for link in plan.links:
            left -= link.round_seconds * work[link].rounds
            yield from self._test_link(link, members[link], link in plan.whole, left)
        give_order(self._nodes, Finish())

    def _test_link(self, link: PairLink, members: list[str], whole: bool, left: float) -> Iterator[ActiveTestReport]:
        rounds, title = PairRounds(self._nodes, link, members), f"{link.name} of {link.subject}"
        decision = rounds.search(self._leaves, lambda n: self._show(f"{title}, round {n}", link.round_seconds, left))
        yield report_pairs(rounds, decision, self._leaves, self.ratings)
        if whole and decision.is_clean and len(nodes := tuple(rounds.usable)) > 2:
            self._show("all nodes at once", 2 * link.round_seconds, left)
            result = rounds.run([nodes]).get(nodes)
            if not result or result.outcome in (PairOutcome.HUNG, PairOutcome.UNCONNECTED):  # once may be chance
                result = rounds.run([nodes]).get(nodes)
            yield report_whole(link, nodes, result, self.ratings)

    def _show(self, doing: str, step: float = 10.0, left: float = PAIRS_SHOWN) -> None:
        done = time.monotonic() - self._began
        self._on_progress(ActiveTestProgress(doing=doing, done=done, step=step, planned=done + step + max(left, 0)))


def _skipped(node: str, link: PairLink, why: str) -> Untested:
    return Untested(node=node, check=link.check, subject=link.subject, outcome=Outcome.SKIP, reason=f"in pairs: {why}")
