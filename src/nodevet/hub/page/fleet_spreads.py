"""The fleet's spreads in the order in which the page shows them, and its outliers by node."""

import asyncio
import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from nodevet.hub.measurements import FleetMeasurements
from nodevet.hub.spreads import NamedValue, Spread
from nodevet.model import Better
from nodevet.runtime.threads import in_thread


@dataclass
class OutlierNode:
    """A node with outliers, and the worst of them."""

    worst: NamedValue
    spread: Spread
    count: int = 0


@dataclass(frozen=True)
class RankedSpreads:
    """The spreads and the nodes with outliers, each the worst first."""

    by_id: Mapping[str, Spread] = field(default_factory=dict)
    nodes: tuple[OutlierNode, ...] = ()
    outliers: int = 0
    suspects: int = 0
    compared: bool = False  # any group, across nodes
    all_named: bool = True  # else a group has more outliers than the hub names, so `nodes` may lack some
    version: int = -1  # of the measurements; -1 until the spreads have been worked out once

    def search(self, text: str) -> list[Spread]:
        """The spreads that have each word of the text in their check, name, unit, kind, model or setup."""
        found = list(self.by_id.values())
        for word in set(text.lower().split()):
            found = [spread for spread in found if word in spread.group.lower()]
        return found


class SpreadRanker:
    """Ranks the spreads once for all viewers, and only while there is one."""

    def __init__(self, measurements: FleetMeasurements) -> None:
        self._measurements = measurements
        self._ranked = RankedSpreads()
        self._ranking: asyncio.Task[None] | None = None

    async def latest(self, wait: float) -> RankedSpreads:
        """The newest ranking. The caller that begins a new one waits up to `wait` seconds for it."""
        is_busy = self._ranking and not self._ranking.done()
        if self._ranked.version != self._measurements.version and not is_busy:
            self._ranking = asyncio.create_task(self._rank())
            await asyncio.wait([self._ranking], timeout=wait)
        return self._ranked

    async def _rank(self) -> None:
        spreads = await self._measurements.spreads()
        if (version := self._measurements.spreads_version) != self._ranked.version:
            self._ranked = await in_thread(partial(rank, spreads, version))


def rank(spreads: Iterable[Spread], version: int) -> RankedSpreads:
    ordered = sorted(spreads, key=_worst_first)
    named = [(each, spread) for spread in ordered for each in spread.outliers]
    nodes: dict[str, OutlierNode] = {}
    for each, spread in sorted(named, key=lambda pair: (-abs(gap(pair[0].value, pair[0].expected)), pair[0].node)):
        nodes.setdefault(each.node, OutlierNode(each, spread)).count += 1
    outliers = sum(spread.outlier_count for spread in ordered)
    return RankedSpreads(
        by_id={group_id(spread.group): spread for spread in ordered},
        nodes=tuple(nodes.values()),
        outliers=outliers,
        suspects=sum(spread.suspect_count for spread in ordered),
        compared=any(map(_is_compared, ordered)),
        all_named=outliers == len(named),
        version=version,
    )


def group_id(group: str) -> str:
    """A short name for a group in an address. It is the same at every hub."""
    return hashlib.blake2b(group.encode(), digest_size=8).hexdigest()


def gap(value: float, expected: float | None) -> float:
    """By what share a value is above what was expected. It is 0 where there is no such share."""
    return (value - expected) / abs(expected) if expected else 0.0


def describe_gap(value: float, expected: float | None, better: Better | None) -> str:
    """The gap in words, such as `16% worse`. It is empty where there is none to speak of."""
    percent = 100 * gap(value, expected)
    if abs(percent) <= 0.5 or not better:
        return ""
    size = "over 999" if abs(percent) > 999 else f"{abs(percent):.0f}"
    return f"{size}% {'better' if (percent > 0) == (better is Better.HIGHER) else 'worse'}"


def _worst_first(spread: Spread) -> tuple[object, ...]:
    worst = max((abs(gap(each.value, each.expected)) for each in spread.outliers or spread.suspects), default=-math.inf)
    return not spread.outliers, -worst, not _is_compared(spread), -spread.nodes, spread.group


def _is_compared(spread: Spread) -> bool:
    return bool(spread.better and spread.norm and spread.norm.median)
