"""What the overview shows. It is worked out once for all viewers, and only while there is one."""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from nodevet.errors import StoreError
from nodevet.hub import cliques, parts, status
from nodevet.hub.differences import differences_by_node
from nodevet.hub.notes import NOTES
from nodevet.hub.page import availability, shared
from nodevet.hub.page.fleet_spreads import RankedSpreads
from nodevet.hub.page.render import panel, short_clique_name, showing_notes
from nodevet.hub.page.shared import COOLDOWN_FACTOR
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import FLEET, INCIDENTS, NODES, ORDERS, PERMITS
from nodevet.hub.storage import Changes
from nodevet.model import one_line

AT_LEAST_EVERY = 20.0  # seconds; some things change with time alone, such as the end of a maintenance
log = logging.getLogger(__name__)


@lru_cache(maxsize=8192)
def _name_clique(clique: str) -> tuple[str, str]:
    """A clique's name and its short form, which its nodes' cells share."""
    return one_line(clique, 64), short_clique_name(clique)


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
    def __init__(self, viewer: Viewer) -> None:
        self.version = 0
        self._hub = hub = viewer.hub
        self._viewer = viewer
        self._cells = VersionedMap(self)
        self._odd = VersionedMap(self)
        self._panels = VersionedMap(self)
        self._touched = set(hub.view[NODES])
        self._stale: set[Callable[[], None]] = set()
        self._done: dict[object, tuple[float, float]] = {}  # when each piece of work began, and how long it took
        self._reading: dict[str, asyncio.Task[None]] = {}
        self._spreads_version: int | None = -1
        self._answers: dict[tuple[int, int], msgspec.Raw] = {}
        hub.store.listeners.append(self._on_change)

    def changes_after(self, cursor: str) -> dict[str, Any]:
        """Returns what changed after the cursor. Without one of this hub's cursors, that is everything."""
        self._update_cells()
        self._do_if_due(self._update_summary)
        hub, _, number = cursor.partition("-")
        known = hub == self._hub.id and number.isdecimal() and len(number) < 19 and int(number) <= self.version
        span = int(number) if known else 0, self.version
        if span not in self._answers:
            # Nobody asks again for one that ends in the past, and the whole of a large fleet is a megabyte.
            self._answers = {old: answer for old, answer in list(self._answers.items())[-3:] if old[1] == self.version}
            maps = {"cells": self._cells, "odd": self._odd, "panels": self._panels}
            self._answers[span] = msgspec.Raw(msgspec.json.encode({k: v.after(span[0]) for k, v in maps.items()}))
        return {"cursor": f"{self._hub.id}-{self.version}", "afresh": not known, "changes": self._answers[span]}

    def refresh_slow_panels(self) -> None:
        self._do_if_due(self._update_comparisons)
        by_node = differences_by_node(self._hub.view, guest=self._viewer.guest)  # it has a cache of its own
        self._show("differences", by_node, template="details.html")
        self._read_in_background("lemons", 5, self._hub.ranker.ranking)
        store = self._hub.store
        self._read_in_background("availability", 60, lambda: store.read(partial(availability.charts, now=store.now())))

    def show_spreads(self, fleet: RankedSpreads) -> None:
        if fleet.version != self._spreads_version:
            self._spreads_version = fleet.version
            for name in ("worst_outliers", "worst_spreads"):
                self._show(name, fleet, template="spreads.html")

    def _show(self, name: str, *values: object, template: str = "panels.html") -> None:
        with showing_notes(self._viewer.notes):
            self._panels.put(name, panel(name, *values, template=template).strip())

    def _on_change(self, changes: Changes) -> None:
        for table in changes.keys() & {NODES, NOTES}:
            self._touched.update(changes[table])
            self._stale.add(self._update_comparisons)
        if changes.get(NOTES):
            self._spreads_version = None
        if changes.keys() & {NODES, NOTES, INCIDENTS, ORDERS, PERMITS, FLEET}:
            self._stale.add(self._update_summary)

    def _do_if_due(self, work: Callable[[], None]) -> None:
        began, took = self._done.get(work, (-AT_LEAST_EVERY, 0))
        rested = (now := time.monotonic()) - began
        if rested >= took * COOLDOWN_FACTOR and (work in self._stale or rested >= AT_LEAST_EVERY):
            self._stale.discard(work)
            spent = time.thread_time()
            work()
            self._done[work] = now, time.thread_time() - spent

    def _update_cells(self) -> None:
        nodes, notes, now = self._hub.view[NODES], self._viewer.notes, self._hub.store.now()
        while self._touched:
            if node := nodes.get(name := self._touched.pop()):
                node = status.public_node(node) if self._viewer.guest else node
                listed = node.state != "healthy" or node.in_maintenance(now)
                cause, message = status.main_cause(node, now) if listed else ("", "")
                if node.would_drain:
                    cause, message, _ = status.would_drain_cause(node.verdict)
                    cause = f"would be drained: {cause}"
                if is_capped := not node.silent and node.verdict.is_capped:
                    cause = f"kept in service: {cause}"
                place = _name_clique(cliques.clique_of(self._hub.view, name))
                why = (
                    (sys.intern(one_line(cause, 200)), sys.intern(one_line(message))) if cause or message else ("", "")
                )
                note = sys.intern(one_line(notes[name][-1].text)) if name in notes else ""
                self._cells.put(name, (node.state, *place, *why, *((note, is_capped) if note or is_capped else ())))
            else:
                self._cells.put(name, None)

    def _update_summary(self) -> None:
        self._touched.update(name for name, node in self._hub.view[NODES].items() if node.maintenance)  # it may be over
        summary = status.summary(self._hub.store, self._hub.view, self._hub.options, guest=self._viewer.guest)
        for name in ("counts", "incidents", "brake", "causes"):
            self._show(name, summary)

    def _update_comparisons(self) -> None:
        view, odd = self._hub.view, shared.find_odd_nodes(self._hub.view)
        self._show("returned", parts.returned_gpus(view), template="details.html")
        for name in self._odd.after(0).keys() | odd.keys():
            self._odd.put(name, one_line(odd[name]) if name in odd else None)

    def _read_in_background(self, name: str, every: float, query: Callable[[], Awaitable[object]]) -> None:
        """Renews a panel from the database. The map must stay live while the database is slow or gone."""

        async def read() -> None:
            try:
                self._show(name, await query())
            except StoreError as error:
                log.debug("the page keeps its last %s: %s", name, error)
            await asyncio.sleep(every)

        if name not in self._reading or self._reading[name].done():
            self._reading[name] = asyncio.create_task(read())
