"""Works out each group's norm and spread from all nodes' packed measurements. It blocks, so it runs in a thread."""

import bisect
import itertools
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from nodevet.hub.packing import BASES, COMPARISONS, ROW, GroupName, PackedMeasurements
from nodevet.model import Basis, Better, ComparedMeasurement, Comparison, Norm
from nodevet.policy import outliers
from nodevet.policy.comparison import FEWEST

BINS = 20
MAX_NAMED = 100  # outliers of one group, and as many suspects
_SUSPECT, _OUTLIER = COMPARISONS.index(Comparison.SUSPECT), COMPARISONS.index(Comparison.OUTLIER)
_SAMPLE = ComparedMeasurement("", 0, node="", check="", subject="", time=datetime.fromtimestamp(0, UTC))


class NamedValue(Struct, frozen=True):
    """The value of an outlier or a suspect, and whose it is."""

    node: str
    subject: str
    value: float
    expected: float | None
    against: Basis | None


class Spread(Struct, frozen=True, kw_only=True):
    """How one group's measurements are spread across the fleet."""

    group: str  # its key, from `outliers.group_of`
    check: str
    name: str
    unit: str
    better: Better | None
    kind: str  # of the subjects, such as `gpu` or `node`
    model: str
    setup: str
    devices: int  # the number of values
    nodes: int
    norm: Norm | None  # None with fewer than three nodes
    least: float
    most: float
    histogram: tuple[int, ...]  # the counts in `BINS` equal steps from `least` to `most`; one count if they are equal
    outliers: tuple[NamedValue, ...]  # confirmed by their agents; the worst first, and at most `MAX_NAMED`
    suspects: tuple[NamedValue, ...]  # worse than expected, by their agents or by today's norm, but not confirmed
    outlier_count: int
    suspect_count: int


@dataclass
class _Column:
    """A group's values, node after node."""

    values: "array[float]" = field(default_factory=lambda: array("d"))
    sizes: "array[int]" = field(default_factory=lambda: array("H"))  # of each node's share


@dataclass
class _Worst:
    """Counts the values that are added, and keeps the worst."""

    sign: int  # 1 if higher is better, else -1
    count: int = 0
    kept: list[NamedValue] = field(default_factory=list)

    def add(self, named: NamedValue) -> None:
        self.count += 1
        self.kept.append(named)
        if len(self.kept) > 4 * MAX_NAMED:
            self.kept = self.first()

    def first(self) -> list[NamedValue]:
        return sorted(self.kept, key=lambda each: (self.sign * each.value, each.node))[:MAX_NAMED]


class _Cutoffs:
    """Tells which of a group's values miss its norm.

    To ask `outliers.compare` about each would be too slow, so it searches for the best value that this finds bad.
    """

    def __init__(self, group: str, norm: Norm, ordered: Sequence[float]) -> None:
        self.norm = norm
        self._sign = _sign(group)
        self._better = Better.HIGHER if self._sign > 0 else Better.LOWER
        self._worst_first = ordered[:: self._sign]
        self._by_tolerance: dict[float | None, float] = {}

    def is_missed(self, value: float, tolerance: float | None) -> bool:
        if (cutoff := self._by_tolerance.get(tolerance)) is None:
            bad = bisect.bisect(self._worst_first, False, key=partial(self._is_fine, tolerance=tolerance))
            cutoff = self._by_tolerance[tolerance] = self._sign * self._worst_first[bad - 1] if bad else -math.inf
        return self._sign * value <= cutoff

    def _is_fine(self, value: float, tolerance: float | None) -> bool:
        given = replace(_SAMPLE, value=value, better=self._better, tolerance=tolerance and round(tolerance, 6))
        return not outliers.is_bad(outliers.compare([given], {outliers.group_of(given): self.norm})[0])


def find_norms(nodes: Mapping[str, PackedMeasurements]) -> dict[str, Norm]:
    """The norm of each group that at least three nodes have."""
    return _norms_of(_gather(nodes))


def find_spreads(nodes: Mapping[str, PackedMeasurements]) -> tuple[Spread, ...]:
    """Each group's spread: first those with outliers, then with suspects, then with the most nodes."""
    columns = _gather(nodes)
    norms = _norms_of(columns)
    for column in columns.values():
        column.values = array("d", sorted(column.values))
    compared = {group: norm for group, norm in norms.items() if _sign(group)}
    bad = _find_bad(nodes, {group: _Cutoffs(group, norm, columns[group].values) for group, norm in compared.items()})
    spreads = []
    for group, column in columns.items():
        ordered, parts = column.values, GroupName.parse(group)
        confirmed, suspected = bad.get(group) or (_Worst(1), _Worst(1))
        spreads.append(
            Spread(
                group=group,
                check=parts.check,
                name=parts.name,
                unit=parts.unit,
                better=Better(parts.better) if parts.better else None,
                kind=parts.kind,
                model=parts.model,
                setup=parts.setup,
                devices=len(ordered),
                nodes=len(column.sizes),
                norm=norms.get(group),
                least=ordered[0],
                most=ordered[-1],
                histogram=_histogram(ordered),
                outliers=tuple(confirmed.first()),
                suspects=tuple(suspected.first()),
                outlier_count=confirmed.count,
                suspect_count=suspected.count,
            )
        )
    return tuple(sorted(spreads, key=lambda each: (not each.outliers, not each.suspects, -each.nodes, each.group)))


def _gather(nodes: Mapping[str, PackedMeasurements]) -> dict[str, _Column]:
    columns: dict[str, _Column] = {}
    for packed in nodes.values():
        values, start = packed.values(), 0
        for group, size in zip(packed.groups, packed.sizes, strict=True):
            column = columns.get(group) or columns.setdefault(group, _Column())
            column.values.fromlist(values[start : start + size])
            column.sizes.append(size)
            start += size
    return columns


def _norms_of(columns: Mapping[str, _Column]) -> dict[str, Norm]:
    large = ((group, column) for group, column in columns.items() if len(column.sizes) >= FEWEST)
    # Once they are in order, both of the sorts in `find_norm` take one pass.
    return {group: norm for group, column in large if (norm := outliers.find_norm(sorted(_votes(column))))}


def _votes(column: _Column) -> Sequence[float]:
    """The values that count. A node with more than the usual number gives that many, evenly spaced by rank."""
    sizes = sorted(column.sizes)
    if (usual := sizes[(len(sizes) - 1) // 2]) == sizes[-1]:
        return column.values
    votes, values = array("d"), iter(column.values)
    for size in column.sizes:
        own = sorted(itertools.islice(values, size))
        votes.fromlist([own[(2 * n + 1) * size // (2 * usual)] for n in range(usual)] if size > usual else own)
    return votes


def _find_bad(
    nodes: Mapping[str, PackedMeasurements], cutoffs: Mapping[str, _Cutoffs]
) -> dict[str, tuple[_Worst, _Worst]]:
    """The outliers and the suspects of each group that has any."""
    bad: dict[str, tuple[_Worst, _Worst]] = {}
    for node, packed in nodes.items():
        rows = ROW.iter_unpack(packed.rows)
        for group, size in zip(packed.groups, packed.sizes, strict=True):
            cutoff = cutoffs.get(group)
            for value, expected, tolerance, _, subject, comparison, basis in itertools.islice(rows, size):
                if comparison >= _SUSPECT:
                    like = None if math.isnan(expected) else expected, BASES[basis]
                elif cutoff and cutoff.is_missed(value, None if math.isnan(tolerance) else tolerance):
                    like = cutoff.norm.median, Basis.PEERS
                else:
                    continue
                confirmed, suspected = bad.get(group) or bad.setdefault(group, _new_lists(group))
                named = NamedValue(node, packed.subjects[subject], value, *like)
                (confirmed if comparison == _OUTLIER else suspected).add(named)
    return bad


def _sign(group: str) -> int:
    return {Better.HIGHER.value: 1, Better.LOWER.value: -1}.get(GroupName.parse(group).better, 0)


def _new_lists(group: str) -> tuple[_Worst, _Worst]:
    return _Worst(_sign(group)), _Worst(_sign(group))


def _histogram(ordered: Sequence[float]) -> tuple[int, ...]:
    least, width = ordered[0], ordered[-1] - ordered[0]
    inner = [bisect.bisect_left(ordered, least + width * step / BINS) for step in range(1, BINS if width else 0)]
    return tuple(end - start for start, end in itertools.pairwise([0, *inner, len(ordered)]))
