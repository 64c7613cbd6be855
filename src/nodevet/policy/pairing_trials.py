"""What pairs of nodes have measured, and which of them fall short of a healthy pair."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from statistics import median
from typing import NamedTuple

from nodevet.model import Norm
from nodevet.policy.comparison import FEWEST

Pair = tuple[str, str]  # in the order of the names
RETEST_AT = 0.7  # of the tolerance. A slow node may be lucky once, so a pair that is near the limit clears nobody
DEVIATIONS = 3  # by which a pair must also be slower, where there are enough pairs to tell their spread
FEWEST_FOR_DEVIATION = 8
WIDE_GAP = 0.30  # below the fast pairs; a pair that is slower still has no part in the norm
_MAD_TO_DEVIATION = 1.4826


class PairOutcome(StrEnum):
    MEASURED = "measured"
    WRONG = "wrong-answer"
    HUNG = "hung"
    UNCONNECTED = "no-connection"


class Trial(NamedTuple):
    """One run of one pair."""

    pair: Pair
    outcome: PairOutcome
    speed: float = 0.0
    peak: float = 0.0  # what it reached at best, if other work may have held it up
    detail: str = ""


def pair_of(one: str, other: str) -> Pair:
    return (one, other) if one < other else (other, one)


class Trials:
    """All trials so far, judged against the speed of a healthy pair."""

    def __init__(self, trials: Sequence[Trial], tolerance: float) -> None:
        self.by_pair: dict[Pair, list[Trial]] = {}
        self.partners: dict[str, list[str]] = defaultdict(list)
        for trial in trials:
            if trial.pair not in self.by_pair:
                self.partners[trial.pair[0]].append(trial.pair[1])
                self.partners[trial.pair[1]].append(trial.pair[0])
            self.by_pair.setdefault(trial.pair, []).append(trial)
        speeds = [[t.speed for t in own if t.outcome is PairOutcome.MEASURED] for own in self.by_pair.values()]
        norm = _find_healthy([sum(own) / len(own) for own in speeds if own], tolerance)
        self.expected = norm.median
        # Among few pairs, only their repeats show how noisy the measurement is.
        swings = [abs(own[0] - own[1]) for own in speeds if len(own) > 1]
        self._margin = max(_margin(norm, tolerance), 2 * median(swings) if len(swings) >= FEWEST else 0)
        self.passed = {pair for pair, own in self.by_pair.items() if any(map(self._passes, own))}
        self.good = {node for pair in self.passed for node in pair}
        # With few good pairs, one lucky run would make all others look slow.
        self.is_thin = len(self.passed) < FEWEST

    def of(self, pairs: Collection[Pair]) -> list[Trial]:
        return [trial for pair in pairs for trial in self.by_pair[pair]]

    def is_only_slow(self, pair: Pair) -> bool:
        return all(trial.outcome is PairOutcome.MEASURED for trial in self.by_pair[pair])

    def has_wrong_answer(self, pair: Pair) -> bool:
        return any(trial.outcome is PairOutcome.WRONG for trial in self.by_pair[pair])

    def fall_short(self, pairs: Collection[Pair]) -> bool:
        """Whether these pairs are on average worse than the tolerance allows. A run that failed has no speed."""
        speeds = [max(trial.speed, trial.peak) for trial in self.of(pairs)]
        return not self.expected or sum(speeds) / len(speeds) < self.expected - self._margin

    def is_explained_by_its_nodes(self, pair: Pair) -> bool:
        """Whether it is hardly slower than one of its nodes is at best, as a node may be just within the tolerance."""
        speeds = [self._best(pair_of(node, each) for each in self.partners[node]) for node in pair]
        return self.is_only_slow(pair) and self._best([pair]) >= min(speeds) - RETEST_AT * self._margin

    def _best(self, pairs: Iterable[Pair]) -> float:
        return max(max(trial.speed, trial.peak) for pair in pairs for trial in self.by_pair[pair])

    def _passes(self, trial: Trial) -> bool:
        least = self.expected - RETEST_AT * self._margin
        return trial.outcome is PairOutcome.MEASURED and max(trial.speed, trial.peak) >= least


def _find_healthy(speeds: list[float], tolerance: float) -> Norm:
    """The norm of the fast pairs. The plain median won't do: one slow node of three is in two pairs of the three."""
    if not speeds:
        return Norm(0, 0, 0)
    fast = sorted(speeds, reverse=True)[len(speeds) // FEWEST_FOR_DEVIATION]
    near = [speed for speed in speeds if speed >= fast * (1 - max(WIDE_GAP, tolerance))]
    if len(near) < FEWEST_FOR_DEVIATION:
        return _norm([speed for speed in speeds if speed >= fast * (1 - tolerance)])
    # Slow pairs only widen the lower half, so the upper half tells the spread of the healthy ones.
    middle = _norm(near).median
    upper = [speed for speed in near if speed >= middle]
    rough = _norm([*upper, *(2 * middle - speed for speed in upper)])
    return _norm([speed for speed in near if speed >= middle - RETEST_AT * _margin(rough, tolerance)])


def _norm(speeds: list[float]) -> Norm:
    middle = median(speeds)
    return Norm(middle, median(abs(speed - middle) for speed in speeds) * _MAD_TO_DEVIATION, len(speeds))


def _margin(norm: Norm, tolerance: float) -> float:
    spread = DEVIATIONS * norm.deviation if norm.count >= FEWEST_FOR_DEVIATION else 0
    return max(tolerance * norm.median, spread)
