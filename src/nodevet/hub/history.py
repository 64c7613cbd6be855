"""The fleet's events: the nodes' own, and the hub's."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime

import sqlalchemy as sa
from msgspec.structs import asdict

from nodevet.api.fleet import History, NodeEvent
from nodevet.api.wire import from_json
from nodevet.errors import BadInput
from nodevet.hub.storage import Transaction, tables
from nodevet.hub.storage.state import to_json
from nodevet.model import Event, EventType, as_code, one_line

HUB = "hub"
PAGE = 2000
MAX_HOSTS = 1000
_LOST = "the database was deleted, emptied or replaced; history was lost, and so was all that no running hub held"
_EVENTS = tables.events
log = logging.getLogger(__name__)


def origin_of(event: Event) -> str:
    return f"{event.id}@{event.time.timestamp():.6f}"


def add_event(tx: Transaction, node: str, event: Event, origin: str = "") -> None:
    data = to_json(NodeEvent(node=node, **asdict(event)))
    times = {"time": event.time.timestamp(), "received": tx.now.timestamp()}
    what = {"type": event.type.value, "code": as_code(event.code)}
    tx.events.append({"node": node, "origin": origin, "data": data, **times, **what})


def record_action(tx: Transaction, node: str, code: str, message: str, by: str = HUB, note: str = "") -> None:
    """Adds an event of the hub's own. `node` is empty for the whole fleet, and `note` is an operator's reason."""
    message = f"{message}: {note}" if note else message
    add_event(tx, node, Event(time=tx.now, type=EventType.ACTION, code=code, message=one_line(message, 1000), by=by))


def record_loss(tx: Transaction) -> None:
    if tx.restored:
        record_action(tx, "", "history-lost", _LOST)
        tx.after_commit.append(lambda: log.error("%s", _LOST))


def drop_gaps(tx: Transaction, node: str, since: datetime) -> None:
    recent = _EVENTS.c.node == node, _EVENTS.c.time >= since.timestamp()
    tx.deletions.append(_EVENTS.delete().where(*recent, _EVENTS.c.type == EventType.GAP.value))


def find_stored(tx: Transaction, node: str, origins: Sequence[str]) -> set[str]:
    query = sa.select(_EVENTS.c.origin).where(_EVENTS.c.node == node, _EVENTS.c.origin.in_(origins))
    return set(tx.connection.scalars(query))


def read_page(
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
    events = tuple(from_json(row.data, NodeEvent) for row in rows)
    return History(events=events, next=f"{rows[-1].time!r}_{rows[-1].seq}" if len(rows) == limit else "")
