"""Numbers the events, and reads them back from memory or the store with none lost or doubled."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from nodevet.agent.bad_events import make_sendable
from nodevet.agent.store import Store, in_store_thread
from nodevet.model import Event, EventType, Fault
from nodevet.runtime.threads import awaitable

IN_MEMORY = 1000
MAX_UNSAVED = 10_000  # events that wait in memory for a store that can't be written
PAGE = 50


class Journal:
    """The node's events: the recent ones in memory, and the rest in the store."""

    def __init__(self, store: Store | None, last_id: int) -> None:
        # A new store counts on from the time, so that its ids lie above any cursor from a lost one.
        self.last_id = last_id or time.time_ns() // 1000
        self.saved = self.last_id
        self.published = self.last_id
        self._store = store
        self._recent: deque[Event] = deque(maxlen=MAX_UNSAVED if store else IN_MEMORY)
        self._reading = asyncio.Semaphore()  # so that a write never queues behind a crowd of readers

    def add(self, events: Sequence[Event]) -> list[Event]:
        numbered = [make_sendable(replace(event, id=self.last_id + n)) for n, event in enumerate(events, 1)]
        self.last_id += len(numbered)
        self._recent.extend(numbered)
        while len(self._recent) > IN_MEMORY and self._recent[0].id <= self.saved:
            self._recent.popleft()
        return numbered

    def mark_capped(self, faults: Sequence[Fault]) -> None:
        """Amends the events of these faults that nobody has seen yet. The hub's answer came after they were made."""
        keys = {(fault.check, fault.subject, fault.code) for fault in faults}
        for back in range(1, min(len(self._recent), self.last_id - max(self.published, self.saved)) + 1):
            event = self._recent[-back]
            if event.type in (EventType.OPENED, EventType.CHANGED) and (event.check, event.subject, event.code) in keys:
                self._recent[-back] = replace(event, capped=True)

    def unsaved(self) -> list[Event]:
        return [event for event in self._recent if event.id > self.saved] if self.last_id > self.saved else []

    async def read_after(self, cursor: int) -> list[Event]:
        """The next events. If some are gone, a `gap` event stands in their place."""
        if cursor == self.published:
            return []
        start = cursor if cursor < self.published else 0  # else it is another store's cursor
        events = await self._read_page(start)
        first = events[0].id if events else self.published + 1
        events = [event for n, event in enumerate(events) if event.id == first + n]  # a later hole gets its own gap
        if cursor and first != cursor + 1:
            message = "the events after this cursor are no longer stored"
            return [Event(id=first - 1, time=datetime.now(UTC), type=EventType.GAP, message=message), *events]
        return events

    async def read_between(self, since: float, until: float) -> AsyncIterator[Event]:
        cursor = 0
        while events := await self._read_page(cursor, since, until):
            cursor = events[-1].id
            for event in events:
                yield event

    async def _read_page(self, cursor: int, since: float = 0, until: float = float("inf")) -> list[Event]:
        store, events = self._store, []
        if store and not (self._recent and self._recent[0].id <= cursor + 1):
            await self._reading.acquire()
            read = awaitable(in_store_thread(lambda: store.events(cursor, PAGE, since, until)))
            read.add_done_callback(lambda _: self._reading.release())
            events = await asyncio.shield(read)
        events = events or [e for e in self._recent if e.id > cursor and since <= e.time.timestamp() <= until]
        return [event for event in events[:PAGE] if event.id <= self.published]
