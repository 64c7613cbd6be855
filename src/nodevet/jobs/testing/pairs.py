"""Runs the rounds of pairs that the search asks for, on one link."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from nodevet.checks.pytorch.pair_process import EndResult
from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.testing.ordering import give_order
from nodevet.jobs.testing.orders import Meet, Meeting, PairLink, Prepare
from nodevet.policy.pairing import MAX_ROUNDS, PairingDecision, decide
from nodevet.policy.pairing_trials import PairOutcome, Trial

_GRAVEST_FIRST = (PairOutcome.WRONG, PairOutcome.HUNG, PairOutcome.UNCONNECTED, PairOutcome.MEASURED)
MAX_BREAKS = 2  # in a row, after which a node is left out. The first may be its partner's doing


class PairRounds:
    """The trials of one link, among the nodes that have it."""

    def __init__(self, nodes: JobNodes, link: PairLink, members: Sequence[str]) -> None:
        self.link = link
        self.members = members
        self.trials: list[Trial] = []
        self.broken: dict[str, str] = {}  # the nodes on which the test itself fails, and why
        self._nodes = nodes
        self._breaks: Counter[str] = Counter()

    def search(self, leaves: Mapping[str, str], announce: Callable[[int], object]) -> PairingDecision:
        """The decision still has `next_pairs` if the rounds ran out."""
        number = 0
        while (decision := decide(self.usable, self.trials, leaves, self.link.tolerance)).next_pairs:
            if (number := number + 1) > MAX_ROUNDS:
                break
            announce(number)
            results = self.run(decision.next_pairs)
            if len(results) < len(decision.next_pairs):  # so that the nodes of a broken trial get other partners
                self.members = [*self.members[1:], self.members[0]]
            for pair in decision.next_pairs:
                if result := results.get(pair):
                    self.trials.append(Trial(pair, result.outcome, result.speed, result.peak, result.detail))
        return decision

    @property
    def usable(self) -> list[str]:
        return [node for node in self.members if node not in self.broken]

    def run(self, groups: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], EndResult]:
        """Runs all groups at once. One in which the test broke on any node has no result."""
        ready = give_order(self._nodes, Prepare(self.link, tuple(node for group in groups for node in group)))
        self._count_breaks({node: ready[node].broke for group in groups for node in group if ready[node].broke})
        meetings = tuple(
            Meeting(group, tuple(ready[node].host for node in group[:2]), tuple(ready[node].port for node in group[:2]))
            for group in groups
            if not any(ready[node].broke for node in group)
        )
        replies, results = give_order(self._nodes, Meet(self.link, meetings)), {}
        for group in (meeting.nodes for meeting in meetings):
            self._count_breaks({node: replies[node].broke for node in group})
            ends = [result for node in group if (result := replies[node].result)]
            worst = min(ends, key=lambda end: (_GRAVEST_FIRST.index(end.outcome), end.speed), default=None)
            if worst and (len(ends) == len(group) or worst.outcome is PairOutcome.WRONG):
                results[group] = EndResult(worst.outcome, worst.speed, min(end.peak for end in ends), worst.detail)
        return results

    def _count_breaks(self, reasons: Mapping[str, str]) -> None:
        for node, reason in reasons.items():
            self._breaks[node] = self._breaks[node] + 1 if reason else 0
            if self._breaks[node] >= MAX_BREAKS:
                self.broken[node] = reason
