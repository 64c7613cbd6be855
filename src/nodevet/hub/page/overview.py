"""What the overview shows. It is worked out once for all viewers, and only while there is one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from nodevet.errors import StoreError
from nodevet.hub import cliques, status
from nodevet.hub.core import Hub
from nodevet.hub.page import availability
from nodevet.hub.page.fleet_spreads import RankedSpreads
from nodevet.hub.page.render import panel, short_clique_name
from nodevet.hub.records import FLEET, INCIDENTS, NODES, ORDERS, PERMITS
from nodevet.hub.storage import Changes
from nodevet.model import one_line

COOLDOWN_FACTOR = 30  # work is not repeated for this many times as long as it took
AT_LEAST_EVERY = 20.0  # seconds; some things change with time alone, such as the end of a maintenance
log = logging.getLogger(__name__)


class VersionedMap:
    """Named values that remember the version of their last change. None is a removal."""

    def __init__(self, overview: "Overview") -> None:
        self._overview = overview
        self._values: dict[str, tuple[int, Any]] = {}

    def put(self, name: str, value: Any) -> None:
        if self._values.get(name, (0, None))[1] != value:
            self._values.pop(name, None)
            self._overview.version += 1
            self._values[name] = self._overview.version, value

    def after(self, version: int) -> dict[str, Any]:
        changed = {}
        for name, (when, value) in reversed(self._values.items()):
            if when <= version:
                break
            changed[name] = value
        return changed


class Overview:
    def __init__(self, hub: Hub, *, guest: bool = False) -> None:
        self.version = 0
        self._hub = hub
        self._guest = guest
        self._cells = VersionedMap(self)
        self._odd = VersionedMap(self)
        self._panels = VersionedMap(self)
        self._touched = set(hub.view[NODES])
        self._stale: set[Callable[[], None]] = set()
        self._done: dict[object, tuple[float, float]] = {}  # when each piece of work began, and how long it took
        self._reading: dict[str, asyncio.Task[None]] = {}
        self._spreads_version = -1
        self._answers: dict[tuple[int, int], msgspec.Raw] = {}
        hub.store.listeners.append(self._on_change)

    def changes_after(self, cursor: str) -> dict[str, Any]:
        """Returns what changed after the cursor. Without one of this hub's cursors, that is everything."""
        self._refresh()
        hub, _, number = cursor.partition("-")
        known = hub == self._hub.id and number.isdecimal() and len(number) < 19 and int(number) <= self.version
        span = int(number) if known else 0, self.version
        if span not in self._answers:
            if len(self._answers) >= 8:
                del self._answers[next(iter(self._answers))]
            maps = {"cells": self._cells, "odd": self._odd, "panels": self._panels}
            self._answers[span] = msgspec.Raw(msgspec.json.encode({k: v.after(span[0]) for k, v in maps.items()}))
        return {"cursor": f"{self._hub.id}-{self.version}", "afresh": not known, "changes": self._answers[span]}

    def show_spreads(self, fleet: RankedSpreads) -> None:
        if fleet.version != self._spreads_version:
            self._spreads_version = fleet.version
            for name in ("worst_outliers", "worst_spreads"):
                self._panels.put(name, panel(name, fleet, template="spreads.html").strip())

    def _on_change(self, changes: Changes) -> None:
        if NODES in changes:
            self._touched.update(changes[NODES])
            self._stale.add(self._update_differences)
        if changes.keys() & {NODES, INCIDENTS, ORDERS, PERMITS, FLEET}:
            self._stale.add(self._update_summary)

    def _refresh(self) -> None:
        self._update_cells()
        for work in (self._update_summary, self._update_differences):
            began, took = self._done.get(work, (-AT_LEAST_EVERY, 0))
            rested = (now := time.monotonic()) - began
            if rested >= took * COOLDOWN_FACTOR and (work in self._stale or rested >= AT_LEAST_EVERY):
                self._stale.discard(work)
                spent = time.thread_time()
                work()
                self._done[work] = now, time.thread_time() - spent
        self._read_in_background("lemons", 5, self._hub.ranker.ranking)
        store = self._hub.store
        self._read_in_background("availability", 60, lambda: store.read(partial(availability.charts, now=store.now())))

    def _update_cells(self) -> None:
        nodes, now = self._hub.view[NODES], self._hub.store.now()
        while self._touched:
            if node := nodes.get(name := self._touched.pop()):
                node = status.public_node(node) if self._guest else node
                listed = node.state != "healthy" or node.in_maintenance(now)
                cause, message = status.main_cause(node, now) if listed else ("", "")
                if node.would_drain:
                    cause, message, _ = status.would_drain_cause(node.verdict)
                    cause = f"would be drained: {cause}"
                clique = cliques.clique_of(self._hub.view, name)
                place = one_line(clique, 64), short_clique_name(clique)
                self._cells.put(name, (node.state, *place, one_line(cause, 80), one_line(message, 160)))
            else:
                self._cells.put(name, None)

    def _update_summary(self) -> None:
        self._touched.update(name for name, node in self._hub.view[NODES].items() if node.maintenance)  # it may be over
        summary = status.summary(self._hub.store, self._hub.view, self._hub.options, guest=self._guest)
        for name in ("counts", "incidents", "brake", "causes"):
            self._panels.put(name, panel(name, summary))

    def _update_differences(self) -> None:
        odd = {name: how for each in cliques.list_cliques(self._hub.view).cliques for name, how in each.odd.items()}
        for name in self._odd.after(0).keys() | odd.keys():
            self._odd.put(name, one_line(odd[name], 160) if name in odd else None)

    def _read_in_background(self, name: str, every: float, query: Callable[[], Awaitable[object]]) -> None:
        """Renews a panel from the database. The map must stay live while the database is slow or gone."""

        async def read() -> None:
            try:
                self._panels.put(name, panel(name, await query()))
            except StoreError as error:
                log.debug("the page keeps its last %s: %s", name, error)
            await asyncio.sleep(every)

        if name not in self._reading or self._reading[name].done():
            self._reading[name] = asyncio.create_task(read())
