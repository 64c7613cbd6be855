"""Finds the measurements that are worse than their siblings', their peers' or their own past.

docs/concepts/outliers.md gives the rules and their reasons.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.model import Basis, Better, ComparedMeasurement, Comparison, Finding, Norm, Outcome, Remedy, one_line
from nodevet.policy.comparison import FEWEST

OUTLIER = "outlier"  # the code of the fault
TOLERANCE = 0.10
WIDER = 0.20  # added to the tolerance against the second best sibling
# By the least size of a group: the deviations by which a measurement must also be worse. A small group often
# overstates its spread, and a tiny one can't tell it.
DEVIATIONS = {16: 3, 8: 2, 0: 0}
_LIKE: dict[Basis | None, str] = {
    Basis.PAST: "as in its own past",
    Basis.PAST_ONLY: "as in its own past, though its peers are no better",
}
_MAD_TO_DEVIATION = 1.4826
_NO_DEVICES = ("mount", "service", "process", "file", "port")  # two of these have nothing in common


class _Expectation(NamedTuple):
    against: Basis
    value: float
    is_missed: bool


def group_of(measurement: ComparedMeasurement) -> str:
    """The key that a measurement shares with those that it may be compared with, on its node or on others."""
    m, kind = measurement, measurement.subject.partition(":")[0]
    return "\t".join(
        (m.check, m.name, m.unit, m.better or "", m.subject if kind in _NO_DEVICES else kind, m.model, m.setup)
    )


def identity_of(measurement: ComparedMeasurement) -> str:
    """The key that a measurement shares with its own past. A device takes its past along to another slot."""
    return f"{group_of(measurement)}\t{measurement.uuid or measurement.subject}"


def find_norm(values: Collection[float]) -> Norm | None:
    """What is usual among the values; None if they are too few, or fall into two halves of which neither is usual."""
    if len(values) < FEWEST:
        return None
    low, high = _middle(values)
    if high - low > TOLERANCE * abs(median := (low + high) / 2):
        return None
    return Norm(median, _median([abs(value - median) for value in values]) * _MAD_TO_DEVIATION, len(values))


def compare(
    measurements: Sequence[ComparedMeasurement],
    peers: Mapping[str, Norm] = {},
    past: Mapping[str, float] = {},
    accepted: Collection[str] = (),
    earlier: Iterable[ComparedMeasurement] = (),
) -> list[ComparedMeasurement]:
    """Judges one run on one node. Each measurement comes back as ok, suspect or not compared.

    `peers` is keyed by `group_of`, and `past` by `identity_of`. An `accepted` identity is held only to its past.
    An `earlier` outlier stays held to what was expected of it, should its siblings or peers be out of reach now.
    """
    owed = {
        (identity_of(each), each.against): Norm(each.expected, 0, 1)
        for each in earlier
        if each.comparison is Comparison.OUTLIER and each.expected is not None
    }
    keys = [group_of(each) for each in measurements]
    groups: dict[str, list[float]] = defaultdict(list)
    for key, each in zip(keys, measurements, strict=True):
        groups[key].append(each.value)
    siblings = {key: find_norm(values) for key, values in groups.items()}
    judged = []
    for key, each in zip(keys, measurements, strict=True):
        identity = identity_of(each) if past or accepted or owed else ""
        norms = () if identity in accepted else ((Basis.SIBLINGS, siblings[key]), (Basis.PEERS, peers.get(key)))
        others = [(basis, norm or owed.get((identity, basis))) for basis, norm in norms]
        own = [(Basis.PAST, Norm(past[identity], 0, 1))] if identity in past else []
        judged.append(_judge(each, [*others, *own], groups[key] if others else ()))
    return judged


def compare_nodes(measurements: Iterable[ComparedMeasurement]) -> list[ComparedMeasurement]:
    """Judges one run on many nodes, against siblings and against the other nodes."""
    by_node: dict[str, list[ComparedMeasurement]] = defaultdict(list)
    for each in measurements:
        by_node[each.node].append(each)
    peers = find_norms(each for own in by_node.values() for each in own)
    return [each for own in by_node.values() for each in compare(own, peers)]


def find_norms(measurements: Iterable[ComparedMeasurement]) -> dict[str, Norm]:
    """The norm of each group that has enough nodes to outvote one of them."""
    groups: dict[str, list[ComparedMeasurement]] = defaultdict(list)
    for each in measurements:
        groups[group_of(each)].append(each)
    large = {key: group for key, group in groups.items() if len({each.node for each in group}) >= FEWEST}
    return {key: norm for key, group in large.items() if (norm := find_norm([each.value for each in group]))}


def confirm(earlier: Iterable[ComparedMeasurement], latest: Iterable[ComparedMeasurement]) -> list[ComparedMeasurement]:
    """The latest measurements, in which a suspect has become an outlier if it was bad in the run before too."""
    bad = {(each.node, identity_of(each)) for each in earlier if is_bad(each)}
    return [
        replace(each, comparison=Comparison.OUTLIER) if is_bad(each) and (each.node, identity_of(each)) in bad else each
        for each in latest
    ]


def is_bad(measurement: ComparedMeasurement) -> bool:
    return measurement.comparison in (Comparison.SUSPECT, Comparison.OUTLIER)


def describe(measurement: ComparedMeasurement) -> str:
    """Says what was seen and what was expected, as in `gemm is 540 TFLOP/s, expected 640 like its siblings`."""
    m = measurement
    seen = f"{m.name} is {format_value(m.value)} {m.unit}".rstrip()
    like = _LIKE.get(m.against, f"like its {m.against}")
    return seen if m.expected is None else f"{seen}, expected {format_value(m.expected)} {like}"


def format_value(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def to_findings(measurements: Iterable[ComparedMeasurement], *, under_load: bool = True) -> list[Finding]:
    """One finding for each subject of a node that has outliers.

    It only warns if no majority stands against it. Nor is it more for a quick check (not `under_load`) that differs
    only from other nodes or other times, since the jobs differ too.
    """
    proofs = (Basis.SIBLINGS, Basis.PEERS, Basis.PAST) if under_load else (Basis.SIBLINGS,)
    by_subject: dict[str, list[ComparedMeasurement]] = defaultdict(list)
    for each in measurements:
        if each.comparison is Comparison.OUTLIER:
            by_subject[each.subject].append(each)
    findings = []
    for subject, own in by_subject.items():
        own.sort(key=lambda each: each.against not in proofs)
        message = one_line(f"{subject}: {'; '.join(map(describe, own))}")
        outcome = Outcome.FAIL if own[0].against in proofs else Outcome.WARN
        findings.append(Finding(subject, outcome, OUTLIER, message, Remedy.INVESTIGATE))
    return findings


def _judge(
    measurement: ComparedMeasurement, norms: Sequence[tuple[Basis, Norm | None]], siblings: Collection[float]
) -> ComparedMeasurement:
    m, tolerance = measurement, TOLERANCE if measurement.tolerance is None else measurement.tolerance
    if len(siblings) > FEWEST:  # when half or more are slow, the median is among them
        second_best = sorted(siblings, reverse=m.better is Better.HIGHER)[1]
        norms = [*norms, (Basis.BEST_SIBLINGS, Norm(second_best, 0, 1))]
    # A share of 0 is no tolerance at all, so nothing is compared with a median of 0.
    found = [_expect(m, basis, norm, tolerance) for basis, norm in norms if norm and norm.median and m.better]
    if not found:
        return replace(m, comparison=Comparison.NOT_COMPARED, expected=None, against=None)
    shown = next((each for each in found if each.is_missed), found[0])
    comparison = Comparison.SUSPECT if shown.is_missed else Comparison.OK
    if shown.is_missed and shown.against is Basis.PAST and any(each.against is Basis.PEERS for each in found):
        shown = shown._replace(against=Basis.PAST_ONLY)  # what slows a whole fleet must not drain it
    return replace(m, comparison=comparison, expected=shown.value, against=shown.against)


def _expect(measurement: ComparedMeasurement, against: Basis, norm: Norm, tolerance: float) -> _Expectation:
    if against is Basis.BEST_SIBLINGS:
        tolerance = tolerance + WIDER
    spread = norm.deviation * next(factor for size, factor in DEVIATIONS.items() if norm.count >= size)
    worse_by = (norm.median - measurement.value) * (1 if measurement.better is Better.HIGHER else -1)
    return _Expectation(against, norm.median, worse_by > max(tolerance * abs(norm.median), spread))


def _median(values: Collection[float]) -> float:
    return sum(_middle(values)) / 2  # `statistics` would cost the idle agent a MiB


def _middle(values: Collection[float]) -> tuple[float, float]:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
