"""Adds up each node's own faults, without those that many nodes had at once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from nodevet.hub.lemons.tallies import OUT, REPAIR, XID
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import tables

SAME_FAILURE_WITHIN = 3600  # seconds; one failure often opens several faults


class FaultTally(NamedTuple):
    second: int
    kind: str
    node: str
    cause: str


@dataclass
class FaultHistory:
    outs: Counter[str] = field(default_factory=Counter)  # by the first cause
    xids: set[str] = field(default_factory=set)
    repairs: int = 0
    last_out: int = 0
    excused: bool = False  # its latest fault, and so the repairs that follow


def read_tallies(connection: sa.Connection, day: int) -> list[FaultTally]:
    c = tables.tallies.c
    wanted = sa.func.substr(c.what, 1, 3).in_([kind[:3] for kind in (OUT, XID, REPAIR)])
    rows = connection.execute(sa.select(c.node, c.what).where(c.day == day, wanted))
    parts = ((node, *what.split(" ", 2)) for node, what in rows)
    return [FaultTally(int(second), kind, node, cause) for node, kind, second, cause in parts]


def histories(tallies: Iterable[FaultTally], options: HubOptions) -> dict[str, FaultHistory]:
    ordered = sorted(tallies)
    in_bursts = set(_in_bursts(ordered, options.incident_nodes, options.incident_within))
    found: dict[str, FaultHistory] = {}
    for tally in ordered:
        history = found.get(tally.node) or found.setdefault(tally.node, FaultHistory())
        if tally.kind == REPAIR:
            history.repairs += not history.excused
            continue
        if tally.kind == OUT:
            history.excused = tally in in_bursts
        if tally in in_bursts:
            continue
        if tally.cause.startswith("xid-"):
            history.xids.add(tally.cause.removeprefix("xid-"))
        if tally.kind == OUT and tally.second - history.last_out >= SAME_FAILURE_WITHIN:
            history.outs[tally.cause] += 1
            history.last_out = tally.second
    return found


def _in_bursts(ordered: Iterable[FaultTally], least: int, within: float) -> Iterator[FaultTally]:
    """Yields the faults that many nodes had at once, by the rule for incidents.

    The stored incidents can't serve: they close, and none opens for what happens while no hub runs.
    """
    runs: dict[str, list[list[FaultTally]]] = {}
    for tally in ordered:
        if tally.kind != REPAIR:
            own = runs.setdefault(tally.cause, [])
            if not own or tally.second - own[-1][-1].second > within:
                own.append([])
            own[-1].append(tally)
    for run in (run for own in runs.values() for run in own if len(run) >= least):
        start, present = 0, Counter[str]()
        for tally in run:
            present[tally.node] += 1
            while tally.second - run[start].second > within:
                present -= Counter([run[start].node])
                start += 1
            if len(present) >= least:
                yield from run[start:]
                break
