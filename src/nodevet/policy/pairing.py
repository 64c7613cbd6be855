"""Searches a set of nodes in pairs, and tells a bad node from its partner, from a bad path and from a bad switch.

`decide` takes all trials so far, and gives the next round or the result. docs/schedulers/preflight.md has the rules.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nodevet.policy.outliers import TOLERANCE
from nodevet.policy.pairing_trials import Pair, PairOutcome, Trial, Trials, pair_of

MAX_ROUNDS = 12
WITNESSES = 2  # good partners with which a node or a switch must have failed
MOST_PARTNERS = 3  # that a node is tried with while no pair is good


class PairingDecision(NamedTuple):
    """What the trials show. Each fault comes with the trials that prove it."""

    next_pairs: list[Pair]  # none if the search is over
    expected: float | None  # the speed of a healthy pair; None if there was no other pair to compare with
    cleared: set[str]
    nodes: dict[str, list[Trial]]
    switches: dict[str, list[Trial]]
    paths: dict[Pair, list[Trial]]  # between two good nodes
    undecided: list[Trial]  # bad, and explained by none of those

    @property
    def is_clean(self) -> bool:
        return not (self.nodes or self.switches or self.paths or self.undecided)


def decide(
    nodes: Sequence[str], trials: Sequence[Trial], leaves: Mapping[str, str] = {}, tolerance: float = TOLERANCE
) -> PairingDecision:
    """`nodes` are those that can still be paired. `leaves` gives each node's leaf switch, where that is known."""
    return _Search(nodes, Trials(trials, tolerance), leaves).decide()


def count_healthy_rounds(nodes: Sequence[str], leaves: Mapping[str, str] = {}) -> int:
    """How many rounds the search takes if all is well."""
    trials: list[Trial] = []
    rounds = 0
    while pairs := decide(nodes, trials, leaves).next_pairs:
        trials += (Trial(pair, PairOutcome.MEASURED, 1.0) for pair in pairs)
        rounds += 1
    return rounds


class _Round:
    """The pairs of the next round. A node is in at most one."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self.pairs: list[Pair] = []
        self.free = set(nodes)

    def add(self, one: str, other: str) -> bool:
        if not (one in self.free and other in self.free):
            return False
        self.free -= {one, other}
        self.pairs.append(pair_of(one, other))
        return True


class _Search:
    def __init__(self, nodes: Sequence[str], trials: Trials, leaves: Mapping[str, str]) -> None:
        self._nodes = nodes
        self._trials = trials
        self._leaves = defaultdict(str, leaves)
        self._round = _Round(nodes)
        self._good = [node for node in nodes if node in trials.good]
        self._good_on: dict[str, list[str]] = defaultdict(list)
        for node in self._good:
            self._good_on[self._leaves[node]].append(node)
        self._unpaired_good = dict.fromkeys(self._good)
        self._explained: set[Pair] = set()

    def decide(self) -> PairingDecision:
        trials = self._trials
        bad_nodes = self._judge_nodes()
        switches = self._take_shared(bad_nodes) | self._judge_switches()
        paths = self._judge_paths()
        self._strengthen_norm()
        self._pair_the_rest()
        undecided = [
            trial
            for pair, own in trials.by_pair.items()
            if pair not in self._explained
            for trial in own
            if trial.outcome is not PairOutcome.MEASURED or (pair not in trials.passed and trials.fall_short([pair]))
        ]
        measured = sum(any(trial.speed for trial in own) for own in trials.by_pair.values())
        return PairingDecision(
            next_pairs=self._round.pairs,
            expected=trials.expected if measured > 1 else None,
            cleared={node for pair in trials.by_pair for node in pair if self._is_cleared(node)} - bad_nodes.keys(),
            nodes=bad_nodes,
            switches=switches,
            paths=paths,
            undecided=undecided,
        )

    def _is_cleared(self, node: str) -> bool:
        trials = self._trials
        return node in trials.good or not trials.fall_short([pair_of(node, each) for each in trials.partners[node]])

    def _judge_nodes(self) -> dict[str, list[Trial]]:
        trials, found = self._trials, {}
        for node in self._nodes:
            if proof := (self._find_corruption(node) if node in trials.good else self._examine(node)):
                found[node] = trials.of(proof)
                self._explained.update(pair_of(node, partner) for partner in trials.partners[node])
        return found

    def _examine(self, node: str) -> list[Pair]:
        """The pairs that prove a node bad which has not passed yet. If they are too few, it gets a good partner."""
        trials, near = self._trials, self._good_on[self._leaves[node]]
        pairs = [pair_of(node, partner) for partner in trials.partners[node] if partner in trials.good]
        # Only a partner on its own switch tells the node from the switch's uplink.
        needs_near = bool(near) and all(map(self._crosses, pairs))
        if len(pairs) < WITNESSES or needs_near:
            if not self._find_partner(node, near) and not (needs_near and len(pairs) >= WITNESSES):
                self._find_partner(node, self._unpaired_good)
            return []
        if not trials.fall_short(pairs):  # it is slower than most, but within the tolerance
            self._explained.update(filter(trials.is_only_slow, pairs))
            return []
        if trials.is_thin and all(map(trials.is_only_slow, pairs)):
            once = [pair for pair in (*pairs[:WITNESSES], *sorted(trials.passed)) if len(trials.by_pair[pair]) < 2]
            for pair in once:
                self._round.add(*pair)
            if once:
                return []
        return pairs

    def _find_partner(self, node: str, candidates: Iterable[str]) -> bool:
        tried = self._trials.partners[node]
        for partner in candidates:
            if partner not in tried and self._round.add(node, partner):
                del self._unpaired_good[partner]
                return True
        return False

    def _find_corruption(self, node: str) -> list[Pair]:
        """A node that is wrong only now and then passes some trials. Its partners are wrong with no other node."""
        trials = self._trials

        def wrong_with(one: str) -> list[str]:
            return [other for other in trials.partners[one] if trials.has_wrong_answer(pair_of(one, other))]

        pairs = [pair_of(node, each) for each in wrong_with(node) if each in trials.good and wrong_with(each) == [node]]
        return pairs if len(pairs) >= WITNESSES and not all(map(self._crosses, pairs)) else []

    def _take_shared(self, bad_nodes: dict[str, list[Trial]]) -> dict[str, list[Trial]]:
        """Where most nodes of a switch are bad, the switch takes their place in `bad_nodes`."""
        sizes = Counter(self._leaves[node] for node in self._nodes)
        counts = Counter(self._leaves[node] for node in bad_nodes)
        shared = [leaf for leaf, count in counts.items() if leaf and len(sizes) > 1 and count > max(1, sizes[leaf] / 2)]
        return {
            leaf: [trial for node in list(bad_nodes) if self._leaves[node] == leaf for trial in bad_nodes.pop(node)]
            for leaf in shared
        }

    def _judge_switches(self) -> dict[str, list[Trial]]:
        """The same search once more, of the switches, each of which is stood for by its good nodes."""
        trials, found = self._trials, {}
        across: dict[str, dict[str, list[Pair]]] = {leaf: {} for leaf, good in self._good_on.items() if leaf and good}
        for pair in trials.by_pair:
            one, other = (self._leaves[node] for node in pair)
            if one != other and one in across and other in across and trials.good.issuperset(pair):
                across[one].setdefault(other, []).append(pair)
                across[other].setdefault(one, []).append(pair)
        good = {leaf for leaf, own in across.items() if any(trials.passed.intersection(p) for p in own.values())}
        busy = {self._leaves[node] for pair in self._round.pairs if self._crosses(pair) for node in pair}
        for leaf, own in across.items():
            if leaf in good:
                continue
            pairs = [pair for other in own if other in good for pair in own[other]]
            if len(own.keys() & good) >= WITNESSES:
                if trials.fall_short(pairs):
                    found[leaf] = trials.of(pairs)
                    self._explained.update(pair for each in own.values() for pair in each)
            elif leaf not in busy and (good or len(own) < MOST_PARTNERS):
                # One pair at a time leaves a switch, as its uplinks may be too few for more by design.
                others = [other for other in across if other not in own and other not in busy and other != leaf]
                fresh = [other for other in others if not (own or across[other])]
                usable = [other for other in others if other in good or not good]
                busy |= next(({leaf, other} for other in (*fresh, *usable) if self._join(leaf, other)), set())
        return found

    def _join(self, *leaves: str) -> bool:
        ends = [next((node for node in self._good_on[leaf] if node in self._round.free), "") for leaf in leaves]
        return self._round.add(*ends)

    def _judge_paths(self) -> dict[Pair, list[Trial]]:
        """Repeats each pair that has failed although both its nodes pass with others."""
        trials, found = self._trials, {}
        for pair, own in trials.by_pair.items():
            if pair in self._explained or pair in trials.passed:
                continue
            if not trials.good.issuperset(pair):
                if len(self._nodes) == 2 and len(own) < 2:  # there is no other partner
                    self._round.add(*pair)
            elif trials.is_explained_by_its_nodes(pair):
                self._explained.add(pair)
            elif trials.fall_short([pair]):
                if len(own) < (3 if trials.is_thin and trials.is_only_slow(pair) else 2):
                    self._round.add(*pair)
                else:
                    found[pair] = own
        self._explained.update(found)
        return found

    def _strengthen_norm(self) -> None:
        """While a slow pair is held against only a few good ones, good nodes that are free make more of those."""
        trials = self._trials
        if trials.is_thin and any(map(trials.is_only_slow, trials.by_pair.keys() - trials.passed)):
            self._pair_up(self._good)
            for pair in sorted(trials.passed):
                if len(trials.by_pair[pair]) < 2:
                    self._round.add(*pair)

    def _pair_the_rest(self) -> None:
        """Gives each node its first partner. Among few nodes it needs more, as every pair may hold a bad one."""
        trials, count = self._trials, len(self._nodes)
        wanted = MOST_PARTNERS if count <= 4 else 2 if count < 8 or (trials.by_pair and not trials.good) else 1
        waiting = [node for node in self._nodes if len(trials.partners[node]) < wanted]
        waiting = [node for node in waiting if node in trials.good or not (trials.good and trials.partners[node])]
        waiting.sort(key=lambda node: len(trials.partners[node]))
        by_leaf = defaultdict(list)
        for node in waiting:
            by_leaf[self._leaves[node]].append(node)
        for group in (*by_leaf.values(), waiting):
            self._pair_up(group)

    def _pair_up(self, nodes: Iterable[str]) -> None:
        single: list[str] = []
        for node in (node for node in nodes if node in self._round.free):
            if partner := next((each for each in single if each not in self._trials.partners[node]), None):
                single.remove(partner)
                self._round.add(node, partner)
            else:
                single.append(node)

    def _crosses(self, pair: Pair) -> bool:
        return self._leaves[pair[0]] != self._leaves[pair[1]]
