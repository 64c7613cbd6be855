"""Writes events, so that one which the database refuses holds up no other."""

from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from nodevet.api.fleet import NodeEvent, skipped_event
from nodevet.hub.storage import tables
from nodevet.hub.storage.state import to_json

# Errors about a row. A full, locked or absent database raises others, and then the whole transaction must fail.
_REFUSALS = sa.exc.DataError, sa.exc.IntegrityError, sa.exc.ProgrammingError, UnicodeError


def insert(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    if rows and not _try(connection, rows):
        for row in rows:
            if not _try(connection, [row]):
                connection.execute(tables.events.insert(), _in_place_of(row))


def _try(connection: sa.Connection, rows: list[dict[str, Any]]) -> bool:
    savepoint = connection.begin_nested()
    try:
        connection.execute(tables.events.insert(), rows)
    except _REFUSALS:
        savepoint.rollback()
        return False
    savepoint.commit()
    return True


def _in_place_of(row: dict[str, Any]) -> dict[str, Any]:
    number = msgspec.json.decode(row["data"])["id"]
    event = skipped_event(number, datetime.fromtimestamp(row["time"], UTC), "the hub's database refused it")
    data = to_json(NodeEvent(node=row["node"], **msgspec.structs.asdict(event)))
    return row | {"type": event.type.value, "code": event.code, "data": data}
