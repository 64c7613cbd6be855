"""Keeps each node's marks and timeline in the database, so that a report need not read the history.

All of it is derived from the events, also from those that another hub or an older one has stored. So its tables are
no part of the schema: they are made when they are missing, and a hub of 0.1.0 can share the database. If the
form of marks or timelines changes, give the tables new names.
"""

import asyncio
import bisect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from nodevet.hub.report.marks import IS_RELEVANT, Mark, MarkKind, read_mark
from nodevet.hub.report.timeline import Replay, Timeline, with_lost_beginnings
from nodevet.hub.storage import HubStore, Transaction, tables
from nodevet.hub.storage.database import upsert

MAX_MARKS = 50_000  # of one node
ROWS_AT_ONCE = 50_000  # of the history, in one query
BYTES_AT_ONCE = 2 << 20  # of marks, in one transaction
_metadata = sa.MetaData()
# A line of JSON for each mark, in pieces that are joined when the node's timeline is made.
_new_marks = sa.Table(
    "report_new_marks",
    _metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("marks", sa.LargeBinary, nullable=False),
)
_nodes = sa.Table(
    "report_nodes",
    _metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("timeline", sa.LargeBinary, nullable=False),
    sa.Column("marks", sa.LargeBinary, nullable=False),
)
_progress = sa.Table(
    "report_progress",
    _metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("received", sa.Double, nullable=False),
    sa.Column("cut", sa.Double, nullable=False),
    sa.Column("pruned", sa.Double, nullable=False),
)
_E = tables.events.c
_encoder = msgspec.json.Encoder()
_decode_marks = msgspec.json.Decoder(Mark).decode_lines
_decode_timeline = msgspec.msgpack.Decoder(Timeline).decode
_updating: weakref.WeakKeyDictionary[HubStore, asyncio.Lock] = weakref.WeakKeyDictionary()


class Progress(NamedTuple):
    """How far the index has read the history, and how far back that goes."""

    seq: int = 0
    received: float = 0.0  # of that event, since SQLite gives the number of a deleted last row to the next
    cut: float = 0.0  # events before this time were gone before the index could read them
    pruned: float = 0.0  # events before this time have been deleted since


class _Batch(NamedTuple):
    before: Progress | None
    after: Progress
    marks: dict[str, bytearray]
    afresh: bool  # the index is of another history
    is_last: bool


class _Joined(NamedTuple):
    progress: Progress | None
    rows: list[dict[str, object]]


async def update_index(store: HubStore) -> None:
    """Reads the events that were stored since the last time. With none, it writes nothing."""
    async with _updating.setdefault(store, asyncio.Lock()):
        # Each round is a call of its own, so that its data is freed before the next.
        while await _add_marks(store):
            pass
        while await _renew_timelines(store):
            pass


async def _add_marks(store: HubStore) -> bool:
    """Stores the marks of some events. Returns whether more remain; those that arrive meanwhile can wait."""
    if not (batch := await store.read(_read_events)):
        return False
    return not (await store.change(partial(_store_batch, batch=batch)) and batch.is_last)


async def _renew_timelines(store: HubStore) -> bool:
    """Replays some nodes. Returns whether there were any to replay."""
    if (joined := await store.read(_make_timelines)).rows:
        await store.change(partial(_store_timelines, joined=joined))
    return bool(joined.rows)


def read_progress(connection: sa.Connection) -> Progress | None:
    if not _metadata.tables.keys() <= set(sa.inspect(connection).get_table_names()):
        return None
    row = connection.execute(sa.select(*(_progress.c[name] for name in Progress._fields))).first()
    return Progress(*row) if row else None


def read_timelines(connection: sa.Connection, names: Collection[str]) -> Iterator[tuple[str, Timeline]]:
    query = sa.select(_nodes.c.node, _nodes.c.timeline).where(_nodes.c.node.in_(names))
    return ((name, _decode_timeline(data)) for name, data in connection.execute(query).all())


def read_marks(connection: sa.Connection, name: str) -> list[Mark]:
    return _decode_marks(connection.scalar(sa.select(_nodes.c.marks).where(_nodes.c.node == name)) or b"")


def read_names(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(_nodes.c.node)))


def note_pruning(connection: sa.Connection, before: float) -> None:
    if read_progress(connection):
        connection.execute(_progress.update().where(_progress.c.pruned < before).values(pruned=before))


def drop_nodes(connection: sa.Connection, names: Collection[str]) -> None:
    if names and read_progress(connection):
        connection.execute(_nodes.delete().where(_nodes.c.node == sa.bindparam("name")), [{"name": n} for n in names])


def _read_events(connection: sa.Connection) -> _Batch | None:
    """The marks of the next events, or None if there are no new events."""
    before = read_progress(connection)
    last = connection.scalar(sa.select(sa.func.max(_E.seq))) or 0
    start = before and _find_place(connection, before)
    afresh = not start
    after = start = start or _find_beginning(connection)
    if (start == before or not (before or last)) and start.seq >= last:
        return None
    marks: dict[str, bytearray] = defaultdict(bytearray)
    seq, size = start.seq, 0
    while seq < last and size < BYTES_AT_ONCE:
        end = min(seq + ROWS_AT_ONCE, last)
        query = sa.select(_E.node, _E.seq, _E.time, _E.origin, _E.data).where(_E.seq > seq, _E.seq <= end, IS_RELEVANT)
        rows = connection.execute(query.order_by(_E.seq).limit(limit := 1000)).all()
        for node, number, time, origin, data in rows:
            if node and (mark := read_mark(number, time, origin, data)):
                marks[node] += (line := _encoder.encode(mark) + b"\n")
                size += len(line)
        seq = rows[-1].seq if len(rows) == limit else end
    newest = sa.select(_E.seq, _E.received).where(_E.seq <= seq).order_by(_E.seq.desc()).limit(1)
    if row := connection.execute(newest).first():
        after = start._replace(seq=row.seq, received=row.received)
    return _Batch(before, after, marks, afresh, is_last=seq >= last)


def _find_place(connection: sa.Connection, progress: Progress) -> Progress | None:
    """Where to go on reading, or None if the history is not the one that was indexed."""
    if connection.scalar(sa.select(_E.received).where(_E.seq == progress.seq)) == progress.received:
        return progress
    if progress.received < progress.pruned or not progress.seq:  # all that was read is gone, so the rest is new
        return progress._replace(seq=0, received=0.0)
    earlier = sa.select(_E.seq, _E.received).where(_E.received < progress.received)
    row = connection.execute(earlier.order_by(_E.received.desc()).limit(1)).first()
    return progress._replace(seq=row.seq, received=row.received) if row else None


def _find_beginning(connection: sa.Connection) -> Progress:
    first = connection.execute(sa.select(_E.seq, _E.received, _E.code).order_by(_E.seq).limit(1)).first()
    return Progress(cut=first.received) if first and (first.seq > 1 or first.code == "history-lost") else Progress()


def _store_batch(tx: Transaction, batch: _Batch) -> bool:
    """Returns False if another hub was quicker."""
    connection = tx.connection
    if read_progress(connection) != batch.before:
        return False
    if batch.afresh:
        _metadata.create_all(connection)
        for table in _metadata.sorted_tables:
            connection.execute(table.delete())
    pieces = ({"node": name, "seq": batch.after.seq, "marks": bytes(marks)} for name, marks in batch.marks.items())
    while some := list(itertools.islice(pieces, 500)):  # a row takes much more memory on its way to the database
        upsert(connection, _new_marks, some)
    upsert(connection, _progress, [{"id": 1, **batch.after._asdict()}])
    return True


def _make_timelines(connection: sa.Connection) -> _Joined:
    """Replays some of the nodes that have new marks."""
    rows: list[dict[str, object]] = []
    size, name = 0, ""
    progress = read_progress(connection)
    while progress and size < BYTES_AT_ONCE // 4:  # the rows are copied several times on their way
        following = sa.select(_new_marks.c.node).where(_new_marks.c.node > name).distinct().order_by(_new_marks.c.node)
        if not (names := connection.scalars(following.limit(20)).all()):
            break
        lines: dict[str, bytes] = defaultdict(bytes)
        for table in (_new_marks, _nodes):  # in this order, since another hub may be moving them
            for node, piece in connection.execute(
                sa.select(table.c.node, table.c.marks).where(table.c.node.in_(names))
            ):
                lines[node] += piece
        for name in names:
            marks, timeline = _replay(sorted(set(_decode_marks(lines[name]))), progress)
            data = _encoder.encode_lines(marks)
            rows.append({"node": name, "timeline": msgspec.msgpack.encode(timeline), "marks": data})
            size += len(data)
    return _Joined(progress, rows)


def _replay(marks: list[Mark], progress: Progress) -> tuple[list[Mark], Timeline]:
    """The node's timeline, and the marks that are still needed: what is open keeps them beyond `history_for`."""
    if progress.cut:
        marks = with_lost_beginnings(marks, progress.cut)
    too_many = len(marks) > MAX_MARKS
    limit = max(progress.pruned, marks[-MAX_MARKS].time if too_many else 0)
    replay = Replay(marks)
    old = bisect.bisect(replay.idle_at, limit)
    if not old and not too_many:
        return marks, replay.timeline
    idle = replay.idle_at[old - 1] if old else 0.0
    kept = [mark for mark in marks if mark.time > idle][-2 * MAX_MARKS :]
    head = [Mark(marks[0].time, 0, MarkKind.NOTHING), *[Mark(limit, 0, MarkKind.GAP)] * (limit > progress.pruned)]
    marks = sorted([*head, *kept])
    return marks, Replay(marks).timeline


def _store_timelines(tx: Transaction, joined: _Joined) -> None:
    if read_progress(tx.connection) == joined.progress:  # else these nodes may have got more marks
        upsert(tx.connection, _nodes, joined.rows)
        done = [{"name": row["node"]} for row in joined.rows]
        tx.connection.execute(_new_marks.delete().where(_new_marks.c.node == sa.bindparam("name")), done)
