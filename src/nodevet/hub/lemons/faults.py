"""What each node's own faults add up to, once those that it had with a crowd are left out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from nodevet.hub.lemons.tallies import OUT, REPAIR, XID
from nodevet.hub.options import HubOptions
from nodevet.hub.storage import tables

ONE_TIME = 3600  # seconds; one failure often opens several faults


class Mark(NamedTuple):
    second: int
    kind: str
    node: str
    cause: str


@dataclass
class Past:
    outs: Counter[str] = field(default_factory=Counter)  # by the first cause
    xids: set[str] = field(default_factory=set)
    repairs: int = 0
    last_out: int = 0
    excused: bool = False  # its latest fault, and so the repairs that follow


def marks(connection: sa.Connection, day: int) -> list[Mark]:
    c = tables.tallies.c
    wanted = sa.func.substr(c.what, 1, 3).in_([kind[:3] for kind in (OUT, XID, REPAIR)])
    rows = connection.execute(sa.select(c.node, c.what).where(c.day == day, wanted))
    return [Mark(int(second), kind, node, cause) for node, what in rows for kind, second, cause in [what.split(" ", 2)]]


def pasts(all_marks: Iterable[Mark], options: HubOptions) -> dict[str, Past]:
    ordered = sorted(all_marks)
    crowded = set(_crowded(ordered, options.incident_nodes, options.incident_within))
    found: dict[str, Past] = {}
    for mark in ordered:
        past = found.get(mark.node) or found.setdefault(mark.node, Past())
        if mark.kind == REPAIR:
            past.repairs += not past.excused
            continue
        if mark.kind == OUT:
            past.excused = mark in crowded
        if mark in crowded:
            continue
        if mark.cause.startswith("xid-"):
            past.xids.add(mark.cause.removeprefix("xid-"))
        if mark.kind == OUT and mark.second - past.last_out >= ONE_TIME:
            past.outs[mark.cause] += 1
            past.last_out = mark.second
    return found


def _crowded(ordered: Iterable[Mark], least: int, within: float) -> Iterator[Mark]:
    """By the rule for incidents. Those can't serve: they close, and none opens for what happens while no hub runs."""
    runs: dict[str, list[list[Mark]]] = {}
    for mark in ordered:
        if mark.kind != REPAIR:
            own = runs.setdefault(mark.cause, [])
            if not own or mark.second - own[-1][-1].second > within:
                own.append([])
            own[-1].append(mark)
    for run in (run for own in runs.values() for run in own if len(run) >= least):
        start, present = 0, Counter[str]()
        for mark in run:
            present[mark.node] += 1
            while mark.second - run[start].second > within:
                present -= Counter([run[start].node])
                start += 1
            if len(present) >= least:
                yield from run[start:]
                break
