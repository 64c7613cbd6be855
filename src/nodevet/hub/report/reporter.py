"""Makes the report for a request: settles the period and the nodes, and says what the history lacks."""

import asyncio
import functools
import itertools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from msgspec.structs import replace

from nodevet.api.privacy import public_event
from nodevet.api.report import FleetReport
from nodevet.config import hosts
from nodevet.config.times import parse_time
from nodevet.errors import BadInput, StoreError
from nodevet.hub import status
from nodevet.hub.core import Hub
from nodevet.hub.housekeeping import SAMPLE_EVERY
from nodevet.hub.notes import notes_of
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.report import index, present
from nodevet.hub.report.downtime import MEMBERS, Membership
from nodevet.hub.report.timeline import FOREVER, Replay, Timeline
from nodevet.hub.report.totals import Periods, Totals
from nodevet.hub.storage import tables
from nodevet.model import Event, EventType, format_utc, one_line

DEFAULT_PERIOD = timedelta(days=30)
NODES_AT_ONCE = 100
GRACE = 60.0  # seconds by which a period may reach past the history without a caveat
_reporting: weakref.WeakKeyDictionary[Hub, asyncio.Lock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Question:
    since: float
    until: float
    now: float
    names: list[str]  # none means all
    nodes: Mapping[str, NodeRecord]
    members: Mapping[str, Membership]
    guest: bool


async def make_report(hub: Hub, query: Mapping[str, str], *, guest: bool) -> FleetReport:
    """The report for the query's `since`, `until` and `hosts`. Raises `BadInput` or `StoreError`."""
    store, asked = hub.store, hub.store.now()
    since, until = (_read_time(query.get(key, ""), asked) for key in ("since", "until"))
    since = since or min(until or asked, asked) - DEFAULT_PERIOD
    if since >= (until or asked) or since >= asked:
        raise BadInput(f"since must be earlier than {'now' if since >= asked else 'until'}")
    names, caveats = status.select_for_history(hub.view, query.get("hosts", "").strip()), []

    async with _reporting.setdefault(hub, asyncio.Lock()):  # one at a time, so that they take little memory
        try:
            await index.update_index(store)
        except StoreError as error:
            caveats.append(f"the latest events may be missing: {error}")
        until, view = min(until or asked, asked), hub.outage.unsaved
        times = since.timestamp(), until.timestamp(), store.now().timestamp()
        question = _Question(*times, names, dict(view[NODES]), dict(view[MEMBERS]), guest)
        report = await store.read(functools.partial(_answer, question=question))

    if (lost := store.history_lost) and lost > since:
        caveats.append(f"history was lost with the database at {format_utc(lost)}, so earlier losses may be missing")
    notes = notes_of(hub.view, (each.node for each in report.worst_nodes), guest=guest)
    worst = tuple(replace(each, notes=notes.get(each.node, ())) for each in report.worst_nodes)
    return replace(report, worst_nodes=worst, caveats=(*report.caveats, *caveats))


def _read_time(text: str, now: datetime) -> datetime | None:
    if not (text := one_line(text, 100)):
        return None
    if (time := parse_time(text, now)).year < 1970:
        raise BadInput(f"{text!r} is before 1970")
    return time


def _answer(connection: sa.Connection, question: _Question) -> FleetReport:
    progress = index.read_progress(connection)
    indexed = index.read_names(connection) if progress else set()
    known = indexed | question.nodes.keys()
    if unknown := [name for name in question.names if name not in known]:
        raise BadInput(f"the hub knows no node named {one_line(hosts.fold(unknown[:1000]), 200)}")
    horizon = max(progress.cut, progress.pruned) if progress else 0.0
    since = min(max(question.since, horizon), question.until)
    shown = functools.lru_cache(4096)(_public_cause) if question.guest else str
    totals = Totals(since, question.until, _find_times_without_hub(connection), shown)

    names, earliest = sorted(question.names or known), FOREVER
    for start in range(0, len(names), NODES_AT_ONCE):
        some = names[start : start + NODES_AT_ONCE]
        timelines = dict(index.read_timelines(connection, some)) if indexed else {}
        firsts = _find_first_events(connection, some)
        for name in some:
            timeline, node, member = (
                timelines.pop(name, Timeline()),
                question.nodes.get(name),
                question.members.get(name),
            )
            joined = member.joined.timestamp() if member else node.since.timestamp() if node else FOREVER
            untold = present.find_untold_marks(timeline, member.untold) if member else []
            if untold or (node and not present.agrees(timeline, node)):
                marks = sorted([*untold, *(index.read_marks(connection, name) if name in indexed else ())])
                timeline = present.complete(marks, node, joined, question.now) if node else Replay(marks).timeline
            joined = min(joined, timeline.first, firsts.get(name, FOREVER))
            gpus = max(timeline.gpus, member.gpus if member else 0, len(node.verdict.gpus) if node else 0)
            totals.add(name, timeline, joined, gpus)
            earliest = min(earliest, joined)

    caveats = []
    if horizon > question.since + GRACE:
        caveats.append(f"the hub has no history from before {_utc(horizon)}, so only the time since then is counted")
    elif question.since + GRACE < earliest < FOREVER:
        caveats.append(f"nothing is known of these nodes before {_utc(earliest)}")
    if totals.with_gaps:
        caveats.append(f"some events of {one_line(hosts.fold(totals.with_gaps), 200)} are lost")
    return replace(totals.report(), caveats=tuple(caveats))


def _find_first_events(connection: sa.Connection, names: list[str]) -> dict[str, float]:
    times = connection.execute(_first_events(len(names)), {f"n{n}": name for n, name in enumerate(names)}).one()
    return {name: time for name, time in zip(names, times, strict=True) if time is not None}


@functools.lru_cache(4)
def _first_events(count: int) -> sa.Executable:
    """A query for each node by itself, which is one look at the index. GROUP BY would read all of it."""
    events = tables.events.c
    first = sa.select(sa.func.min(events.time))
    return sa.select(*(first.where(events.node == sa.bindparam(f"n{n}")).scalar_subquery() for n in range(count)))


def _find_times_without_hub(connection: sa.Connection) -> Periods:
    """The slots of five minutes in which no hub took a sample."""
    slots = connection.scalars(sa.select(tables.samples.c.time).order_by(tables.samples.c.time))
    return [(last + SAMPLE_EVERY, time) for last, time in itertools.pairwise(slots) if time - last > SAMPLE_EVERY]


def _public_cause(cause: str) -> str:
    """The cause as a guest may see it: 0.1.0 put the arguments of NHC's lines into checks' names."""
    words = cause.split(" ")
    event = Event(time=datetime.min, type=EventType.OPENED, message="", check=words[0], code=words[-1])
    return cause if (check := public_event(event).check) == event.check else f"{check} {event.code}"


def _utc(time: float) -> str:
    return format_utc(datetime.fromtimestamp(time, UTC))
