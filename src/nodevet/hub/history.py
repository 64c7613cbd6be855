"""The fleet's events: the nodes' own, and the hub's."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict

from nodevet.api.fleet import History, NodeEvent
from nodevet.errors import BadInput
from nodevet.hub.storage import Turn, tables
from nodevet.model import Event, EventType, as_code, one_line

HUB = "hub"
PAGE = 2000
MAX_HOSTS = 1000
_EVENTS = tables.events
log = logging.getLogger(__name__)


def origin(event: Event) -> str:
    return f"{event.id}@{event.time.timestamp():.6f}"


def add(turn: Turn, node: str, event: Event, origin: str = "") -> None:
    data = msgspec.json.encode(NodeEvent(node=node, **asdict(event))).decode()
    times = {"time": event.time.timestamp(), "received": turn.now.timestamp()}
    what = {"type": event.type.value, "code": as_code(event.code)}
    turn.events.append({"node": node, "origin": origin, "data": data, **times, **what})


def tell(turn: Turn, node: str, code: str, message: str, by: str = HUB) -> None:
    add(turn, node, Event(time=turn.now, type=EventType.ACTION, code=code, message=one_line(message, 1000), by=by))


def report_loss(turn: Turn) -> None:
    if turn.restored:
        message = (
            "the database was deleted, emptied or replaced; history was lost, and so was all that no running hub held"
        )
        tell(turn, "", "history-lost", message)
        turn.after_commit.append(lambda: log.error("%s", message))


def drop_gaps(turn: Turn, node: str, since: datetime) -> None:
    recent = _EVENTS.c.node == node, _EVENTS.c.time >= since.timestamp()
    turn.deletions.append(_EVENTS.delete().where(*recent, _EVENTS.c.type == EventType.GAP.value))


def known(turn: Turn, node: str, origins: Sequence[str]) -> set[str]:
    query = sa.select(_EVENTS.c.origin).where(_EVENTS.c.node == node, _EVENTS.c.origin.in_(origins))
    return set(turn.connection.scalars(query))


def page(
    connection: sa.Connection,
    nodes: Collection[str] = (),
    since: datetime | None = None,
    until: datetime | None = None,
    after: str = "",
    *,
    limit: int = PAGE,
    newest_first: bool = False,
    jobs: bool = True,
) -> History:
    if len(nodes) > MAX_HOSTS:
        raise BadInput(f"history is for at most {MAX_HOSTS} named nodes, or for all")
    place, query = (_EVENTS.c.time, _EVENTS.c.seq), sa.select(_EVENTS.c.time, _EVENTS.c.seq, _EVENTS.c.data)
    if nodes:
        query = query.where(_EVENTS.c.node.in_(nodes))
    if since:
        query = query.where(_EVENTS.c.time >= since.timestamp())
    if until:
        query = query.where(_EVENTS.c.time <= until.timestamp())
    if not jobs:
        query = query.where(_EVENTS.c.type != EventType.JOB.value)
    if after:
        try:
            time, seq = after.split("_")
            cursor = float(time), int(seq[:18])
        except ValueError:
            raise BadInput("`after` must be the `next` of an earlier answer") from None
        query = query.where(sa.tuple_(*place) < cursor if newest_first else sa.tuple_(*place) > cursor)
    rows = connection.execute(query.order_by(*(c.desc() if newest_first else c for c in place)).limit(limit)).all()
    events = tuple(msgspec.json.decode(row.data, type=NodeEvent) for row in rows)
    return History(events=events, next=f"{rows[-1].time!r}_{rows[-1].seq}" if len(rows) == limit else "")
