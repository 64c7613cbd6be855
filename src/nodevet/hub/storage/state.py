"""The hub's present state: named, frozen records of a few types. Each hub holds a copy of them all."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
from sqlalchemy import Connection, Executable
from sqlalchemy.exc import SQLAlchemyError

from nodevet.api.wire import from_json

T = TypeVar("T")


class RecordTable(Generic[T]):
    """A table of records of one type, by name.

    They are stored as JSON, so a new field needs a default, and any other change needs a migration.
    """

    ALL: dict[str, "RecordTable[Any]"] = {}

    def __init__(self, name: str, kind: type[T], compact: Callable[[T], T] = lambda record: record) -> None:
        """`compact` gets each record that is read from the database, and returns an equal one that is smaller."""
        self.name = name
        self._compact = compact
        self._kind = kind
        RecordTable.ALL[name] = self

    def decode(self, data: str) -> T:
        return self._compact(from_json(data, self._kind))  # a newer hub may have written it


Changes = dict[RecordTable[Any], dict[str, Any]]  # None is a removal


class View:
    """The committed records. They change only between transactions, on the event loop."""

    def __init__(self) -> None:
        self._tables: Changes = {}

    def __getitem__(self, table: RecordTable[T]) -> Mapping[str, T]:
        return self._tables.get(table, {})

    def apply(self, changes: Changes) -> None:
        for table, changed in changes.items():
            records = self._tables.setdefault(table, {})
            for name, value in changed.items():
                if value is None:
                    records.pop(name, None)
                else:
                    records[name] = value


class TableDraft(MutableMapping[str, T]):
    """One table as a transaction sees it. Writes go to the transaction's changes."""

    def __init__(self, base: Mapping[str, T], changed: dict[str, T | None], undo: list[Any]) -> None:
        self._base = base
        self._changed = changed
        self._undo = undo

    def __getitem__(self, name: str) -> T:
        if (value := self._changed[name] if name in self._changed else self._base[name]) is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: T | None) -> None:
        if value != (old := self.get(name)):
            self._undo.append((self._changed, name, old))
            self._changed[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self._base) + sum((new is not None) - (name in self._base) for name, new in self._changed.items())

    def copy(self) -> dict[str, T]:
        """Returns a plain dict, which is much quicker to go through."""
        return {name: value for name, value in {**self._base, **self._changed}.items() if value is not None}


class Overlay(View):
    """A view with changes of its own on top of another."""

    def __init__(self, base: View) -> None:
        self.changes: Changes = {}
        self._base = base

    def __getitem__(self, table: RecordTable[T]) -> Mapping[str, T]:
        changed = self.changes.get(table)
        return TableDraft(self._base[table], changed, []) if changed else self._base[table]

    def apply(self, changes: Changes) -> None:
        for table, changed in changes.items():
            self.changes.setdefault(table, {}).update(changed)


class Transaction:
    """One batch of changes, made while no other hub may write. It sees all that was committed before it."""

    def __init__(self, view: View, incoming: Changes, connection: Connection | None, now: datetime) -> None:
        """`incoming` is what other hubs committed since the view. Without a connection, nothing is stored."""
        self.now = now
        self.is_stored = connection is not None
        self._connection = connection
        self.changes: Changes = {table: dict(changed) for table, changed in incoming.items()}
        self.events: list[dict[str, Any]] = []  # rows for the history
        self.causes_changed = False  # if so, incidents must be looked for again
        self.deletions: list[Executable] = []  # from the history
        self.restored = False  # whether the database had lost its content, and has just got the present back
        self.after_commit: list[Callable[[], None]] = []  # called on the event loop
        self._view = view
        self._incoming = incoming
        self._undo: list[Any] = []

    @property
    def connection(self) -> Connection:
        assert self._connection
        return self._connection

    def __getitem__(self, table: RecordTable[T]) -> TableDraft[T]:
        return TableDraft(self._view[table], self.changes.setdefault(table, {}), self._undo)

    def attempt(self, step: Callable[["Transaction"], T]) -> T | Exception:
        """Runs a step. If it raises, its changes are undone and the error is returned, unless the database failed."""
        undo_length, event_count = len(self._undo), len(self.events)
        try:
            return step(self)
        except SQLAlchemyError:
            raise
        except Exception as error:
            while len(self._undo) > undo_length:
                changed, name, old = self._undo.pop()
                changed[name] = old
            del self.events[event_count:]
            return error

    def own_changes(self) -> Iterator[tuple[RecordTable[Any], str, Any]]:
        """Yields the changes that this transaction made, without those that came from other hubs."""
        for table, changed in self.changes.items():
            incoming, records = self._incoming.get(table, {}), self._view[table]
            for name, value in changed.items():
                if value is not (incoming[name] if name in incoming else records.get(name)):
                    yield table, name, value


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
