"""The hub's present state: named, frozen records of a few types. Each hub holds a copy of them all."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
from sqlalchemy import Connection, Executable

T = TypeVar("T")


class Shelf(Generic[T]):
    """Its records are stored as JSON, so a new field needs a default, and any other change a migration."""

    ALL: dict[str, "Shelf[Any]"] = {}

    def __init__(self, name: str, kind: type[T]) -> None:
        self.name = name
        self.decode = msgspec.json.Decoder(kind).decode
        Shelf.ALL[name] = self


Changes = dict[Shelf[Any], dict[str, Any]]  # None is a removal


class View:
    """What is committed. It changes only between turns, on the event loop."""

    def __init__(self) -> None:
        self._shelves: Changes = {}

    def __getitem__(self, shelf: Shelf[T]) -> Mapping[str, T]:
        return self._shelves.get(shelf, {})

    def take(self, changes: Changes) -> None:
        for shelf, changed in changes.items():
            held = self._shelves.setdefault(shelf, {})
            for name, value in changed.items():
                if value is None:
                    held.pop(name, None)
                else:
                    held[name] = value


class Draft(MutableMapping[str, T]):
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
        """Much quicker to go through than the draft itself."""
        return {name: value for name, value in {**self._base, **self._changed}.items() if value is not None}


class Layer(View):
    """A view with changes of its own on top of another."""

    def __init__(self, base: View) -> None:
        self.changes: Changes = {}
        self._base = base

    def __getitem__(self, shelf: Shelf[T]) -> Mapping[str, T]:
        changed = self.changes.get(shelf)
        return Draft(self._base[shelf], changed, []) if changed else self._base[shelf]

    def take(self, changes: Changes) -> None:
        for shelf, changed in changes.items():
            self.changes.setdefault(shelf, {}).update(changed)


class Turn:
    """One transaction, while no other hub may write. It sees all that was committed before it."""

    def __init__(self, view: View, news: Changes, connection: Connection | None, now: datetime) -> None:
        """With no connection, it happens only in memory."""
        self.now = now
        self._connection = connection
        self.changes: Changes = {shelf: dict(changed) for shelf, changed in news.items()}
        self.events: list[dict[str, Any]] = []  # rows for the history
        self.stirred = False  # whether incidents must be looked for again
        self.deletions: list[Executable] = []  # from the history
        self.restored = False  # whether the database had lost its content, and has just got the present back
        self.after_commit: list[Callable[[], None]] = []  # called on the event loop
        self._view = view
        self._news = news
        self._undo: list[Any] = []

    @property
    def connection(self) -> Connection:
        assert self._connection
        return self._connection

    def __getitem__(self, shelf: Shelf[T]) -> Draft[T]:
        return Draft(self._view[shelf], self.changes.setdefault(shelf, {}), self._undo)

    def mark(self) -> tuple[int, int]:
        return len(self._undo), len(self.events)

    def go_back(self, mark: tuple[int, int]) -> None:
        while len(self._undo) > mark[0]:
            changed, name, old = self._undo.pop()
            changed[name] = old
        del self.events[mark[1] :]

    def written(self) -> Iterator[tuple[Shelf[Any], str, Any]]:
        """The changes that are this turn's own."""
        for shelf, changed in self.changes.items():
            news, held = self._news.get(shelf, {}), self._view[shelf]
            for name, value in changed.items():
                if value is not (news[name] if name in news else held.get(name)):
                    yield shelf, name, value


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
