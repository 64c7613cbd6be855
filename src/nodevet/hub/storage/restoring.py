"""Puts what a running hub holds back into a database that has lost it."""

import secrets
from collections.abc import Callable
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct, field

from nodevet.hub.storage import tables
from nodevet.hub.storage.database import upsert
from nodevet.hub.storage.state import Changes, RecordTable, View, to_json

_ROW = {"shelf": "database", "name": "identity"}


class Identity(Struct, frozen=True, kw_only=True):
    """The mark that tells a fleet's database from an emptied or another one, and says when it was last restored."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    restored: float = 0.0  # when
    restored_from: int = 0  # the last revision that the restoring hub had seen
    restored_as: int = 0  # the revision that it wrote


def read_identity(connection: sa.Connection) -> Identity | None:
    text = connection.scalar(sa.select(tables.records.c.data).filter_by(**_ROW))
    try:
        return msgspec.json.decode(text, type=Identity) if text else None
    except msgspec.DecodeError:
        return None


def write_identity(connection: sa.Connection, identity: Identity, now: float) -> None:
    upsert(connection, tables.records, [{**_ROW, "revision": 0, "written": now, "data": to_json(identity)}])


def restore(
    connection: sa.Connection, view: View, is_newer: Callable[[sa.Row[Any]], bool], revision: int, now: float
) -> tuple[Changes, int]:
    """Makes the records equal to the view, but for the newer ones. Returns those, and how many it had to write."""
    wanted: dict[tuple[str, str], str | None] = {
        (table.name, name): to_json(value) for table in RecordTable.ALL.values() for name, value in view[table].items()
    }
    incoming: Changes = {}
    for row in connection.execute(tables.records.select()).all():
        if not (table := RecordTable.ALL.get(row.shelf)):
            continue
        try:
            value = table.decode(row.data) if row.data else None
        except msgspec.DecodeError:
            continue
        key = row.shelf, row.name
        if is_newer(row):
            incoming.setdefault(table, {})[row.name] = value
            wanted.pop(key, None)
        elif wanted.setdefault(key, None) == (None if value is None else to_json(value)):
            del wanted[key]
    stamp = {"revision": revision, "written": now}
    rows = [{"shelf": table, "name": name, "data": data, **stamp} for (table, name), data in wanted.items()]
    upsert(connection, tables.records, rows)
    connection.execute(tables.fleet.update().values(revision=revision))
    return incoming, len(rows)
