"""Adds up the nodes' timelines over a period."""

import heapq
import itertools
import math
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from nodevet.api.fleet import SILENT
from nodevet.api.report import CauseCost, FleetReport, Hours, JobsSaved, NodeCost, RepairTimes
from nodevet.hub.report.marks import JobFate
from nodevet.hub.report.timeline import ALL, FAULT, PLANNED, Timeline

MAX_CAUSES = 2000  # further faults are counted as one cause
OTHER = "other faults"
WORST_NODES = 20
Periods = Sequence[tuple[float, float]]


@dataclass(slots=True)
class _Cost:
    """Seconds that were lost, and the times to repair."""

    node: float = 0.0
    gpu: float = 0.0
    stranded: float = 0.0
    nodes: int = 0
    repairs: "array[float]" = field(default_factory=lambda: array("d"))
    open: "array[float]" = field(default_factory=lambda: array("d"))


class Totals:
    """The sums so far. Its memory grows with the causes, repairs and jobs hit, but not with the nodes."""

    def __init__(self, since: float, until: float, no_hub: Periods = (), shown: Callable[[str], str] = str) -> None:
        """`no_hub` has the times when no hub ran. `shown` gives the name under which a fault's cause is listed."""
        self.since = since
        self.until = until
        self.with_gaps: list[str] = []  # the nodes whose events are incomplete
        self._no_hub = no_hub
        self._shown = shown
        self._capacity = _Cost()
        self._costs: dict[tuple[str, str], _Cost] = {}
        self._jobs = array("q")  # to save room, each is the hash of a job's id with its fate in the last three bits
        self._worst: list[NodeCost] = []

    def add(self, name: str, timeline: Timeline, joined: float, gpus: int) -> None:
        since, until = max(self.since, joined), self.until
        if (present := until - since - _overlap(since, until, timeline.absences)) <= 0:
            return
        self._capacity.node += present
        self._capacity.gpu += present * gpus
        self._capacity.nodes += 1
        own: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for span in timeline.spans:
            start, end = max(span.start, since), min(span.end, until)
            seconds = end - start - (_overlap(start, end, self._no_hub) if span.kind == SILENT else 0)
            if seconds > 0:
                sums = own[self._key(span.kind, span.cause)]
                sums[0] += seconds * span.has_node
                sums[1] += seconds * (max(0, gpus - span.others) if span.gpus == ALL else span.gpus)
                sums[2] += seconds * max(0, gpus - span.gpus - span.others) if span.strands else 0
        for key, (node, gpu, stranded) in own.items():
            cost = self._costs[key]
            cost.node += node
            cost.gpu += gpu
            cost.stranded += stranded
            cost.nodes += 1
        outages = self._add_outages(timeline)
        self._rank(name, {key: sums for key, sums in own.items() if key[0] not in PLANNED}, outages, present)
        for time, fate, job in timeline.jobs:
            if since <= time < until:
                self._jobs.append(hash(job) & ~7 | fate)
        if any(time >= since for time in timeline.gaps):  # a gap is dated by when it was found
            self.with_gaps.append(name)

    def _key(self, kind: str, cause: str) -> tuple[str, str]:
        key = kind, self._shown(cause) if kind == FAULT else cause
        if key not in self._costs:
            key = key if len(self._costs) < MAX_CAUSES or kind != FAULT else (FAULT, OTHER)
            self._costs.setdefault(key, _Cost())
        return key

    def _add_outages(self, timeline: Timeline) -> int:
        outages = [each for each in timeline.outages if each.start < self.until and each.end > self.since]
        for outage in outages:
            cost = self._costs[self._key(FAULT, outage.cause)]
            if outage.end > self.until:
                cost.open.append(self.until - outage.start)
            elif outage.repaired:
                cost.repairs.append(outage.end - outage.start)
        return len(outages)

    def _rank(self, name: str, unplanned: dict[tuple[str, str], list[float]], outages: int, present: float) -> None:
        if not unplanned:
            return
        node, gpu, stranded = map(sum, zip(*unplanned.values(), strict=True))
        _, cause = max(unplanned, key=unplanned.__getitem__)
        hours = _hours([_Cost(node, gpu, stranded)])
        self._worst.append(
            NodeCost(node=name, outages=outages, availability=_left(node, present), cause=cause, **hours)
        )
        if len(self._worst) > 50 * WORST_NODES:
            self._worst = _worst_of(self._worst)

    def report(self) -> FleetReport:
        costs, capacity = self._costs, self._capacity
        jobs = Counter(next(same) & 7 for _, same in itertools.groupby(sorted(self._jobs), lambda job: job >> 3))
        planned = [cost for (kind, _), cost in costs.items() if kind in PLANNED]
        unplanned = [cost for (kind, _), cost in costs.items() if kind not in PLANNED]
        planned_time, unplanned_time = (sum(cost.node for cost in each) for each in (planned, unplanned))
        wanted = capacity.node - planned_time
        causes = [
            CauseCost(
                cause=cause, kind=kind, planned=kind in PLANNED, nodes=c.nodes, repairs=_repairs([c]), **_hours([c])
            )
            for (kind, cause), c in costs.items()
        ]
        counts = {fate.name.lower(): jobs[fate] for fate in JobFate}
        return FleetReport(
            since=datetime.fromtimestamp(self.since, UTC),
            until=datetime.fromtimestamp(self.until, UTC),
            nodes=capacity.nodes,
            capacity=Hours(**_hours([capacity])),
            lost=Hours(**_hours(costs.values())),
            planned=Hours(**_hours(planned)),
            unplanned=Hours(**_hours(unplanned)),
            availability=_left(planned_time + unplanned_time, capacity.node) if capacity.node else None,
            availability_without_planned=_left(unplanned_time, wanted) if wanted > 1e-6 else None,
            gpu_availability=_left(sum(c.gpu for c in costs.values()), capacity.gpu) if capacity.gpu else None,
            causes=tuple(sorted(causes, key=lambda each: (each.planned, -each.node_hours, each.cause))),
            repairs=_repairs(unplanned),
            jobs=JobsSaved(saved=jobs.total() - jobs[JobFate.FAILED], **counts),
            worst_nodes=tuple(_worst_of(self._worst)),
        )


def _overlap(start: float, end: float, periods: Periods) -> float:
    return sum(max(0.0, min(end, last) - max(start, first)) for first, last in periods)


def _left(lost: float, whole: float) -> float:
    return round(max(0.0, 1 - lost / whole), 9)


def _hours(costs: Iterable[_Cost]) -> dict[str, Any]:
    seconds = [(cost.node, cost.gpu, cost.stranded) for cost in costs] or [(0, 0, 0)]
    sums = (round(sum(column) / 3600, 9) for column in zip(*seconds, strict=True))
    return dict(zip(Hours.__struct_fields__, sums, strict=True))


def _repairs(costs: Sequence[_Cost]) -> RepairTimes:
    times = sorted(time for cost in costs for time in cost.repairs)
    still_open = [time for cost in costs for time in cost.open]
    return RepairTimes(
        count=len(times),
        median_seconds=round(statistics.median(times), 3) if times else None,
        p90_seconds=round(times[math.ceil(len(times) * 9 / 10) - 1], 3) if times else None,
        open=len(still_open),
        longest_open_seconds=round(max(still_open), 3) if still_open else None,
    )


def _worst_of(nodes: Iterable[NodeCost]) -> list[NodeCost]:
    return heapq.nsmallest(WORST_NODES, nodes, key=lambda each: (-each.node_hours, -each.gpu_hours, each.node))
