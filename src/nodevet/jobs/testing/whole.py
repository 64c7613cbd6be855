"""Tests all the nodes of a job: each alone, then against each other, then in pairs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.testing.ordering import give_order, list_broken
from nodevet.jobs.testing.orders import FindLinks, Finish, PairLink, TestAlone
from nodevet.jobs.testing.pair_report import report_pairs, report_whole
from nodevet.jobs.testing.pairs import PairRounds
from nodevet.jobs.testing.peers import compare_with_peers
from nodevet.jobs.testing.planning import LinkWork, plan_pairs
from nodevet.jobs.testing.rating import Ratings, reconcile
from nodevet.model import ActiveTestProgress, ActiveTestReport, Outcome, Untested
from nodevet.policy.pairing import count_healthy_rounds
from nodevet.policy.pairing_trials import PairOutcome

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
        self._began = time.monotonic()

    def run(self, seconds: float = 0.0) -> ActiveTestReport:
        """`seconds` makes the nodes' own tests a burn-in. Raises `BadInput` for a mistake that a node finds."""
        nodes = self._nodes
        self._show("each node's own tests", seconds or OWN_TESTS_SHOWN, PAIRS_SHOWN)
        replies = give_order(nodes, TestAlone(self._names, self._brief, seconds))
        self.ratings = Ratings({node: reply.checks for node, reply in replies.items()})
        missing = list_broken({node: reply.broke for node, reply in replies.items()}, "deep")
        own = [reply.report for reply in replies.values() if reply.report]
        report = ActiveTestReport.of_all([ActiveTestReport(nodes=tuple(nodes.names), untested=missing), *own])
        report = compare_with_peers(nodes, report, self.ratings, brief=self._brief, announce=self._show)
        if self._brief and any(map(self.ratings.stops_jobs, report.problems)):  # the job won't start in any case
            return reconcile(report)
        self.in_pairs = ActiveTestReport.of_all(list(self._run_pairs()))
        return reconcile(ActiveTestReport.of_all([report, self.in_pairs]))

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
        plan = plan_pairs(work, brief=self._brief)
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
