"""Keeps the fleet's state true while the database can't be written, and stores it afterwards."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from nodevet.errors import StoreError
from nodevet.hub import brake
from nodevet.hub.records import CONNECTIONS, NODES, NodeConnection, NodeRecord
from nodevet.hub.storage import Changes, HubStore, Transaction
from nodevet.hub.storage.state import Overlay
from nodevet.model import State

MAX_EVENTS = 100_000  # of the hub's own; those of the nodes wait on the nodes
UNCONFIRMED = "not heard by this hub, which cannot use its database"
T = TypeVar("T")


class OutageBuffer:
    def __init__(self, store: HubStore) -> None:
        self.unsaved = Overlay(store.view)  # the stored state, plus what nodes have reported since
        self.shown = Overlay(self.unsaved)  # that, with nodes that this hub can't confirm as pending
        self._store = store
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        store.first_steps.append(self._save)
        store.listeners.append(self._show_bad_news)

    async def change(self, step: Callable[[Transaction], T]) -> tuple[T, bool]:
        """Stores `step`, or else applies it in memory. Also returns whether it was stored."""
        if not self._store.trouble:
            try:
                return await self._store.change(step, wait_for_commit=False), True
            except StoreError:
                pass
        tx = Transaction(self.unsaved, {}, None, self._store.now())
        result = step(tx)
        names = {*tx.changes.get(NODES, ()), *tx.changes.get(CONNECTIONS, ())}
        self._events.extend(tx.events)
        self.keep_unsaved(names, tx)
        return result, False

    def keep_unsaved(self, names: Collection[str], source: Transaction | Overlay) -> None:
        """Keeps these nodes' records in memory. Listeners are notified now, and again once the records are stored."""
        changes: Changes = {NODES: {n: source[NODES].get(n) for n in names}}
        changes[CONNECTIONS] = {n: source[CONNECTIONS].get(n) for n in names}
        if names:
            self.unsaved.apply(changes)
            self._store.notify_listeners(changes)

    def mark_unconfirmed(self, names: Collection[str]) -> None:
        """Shows exactly these nodes as pending, if they were usable."""
        known, before = self.unsaved[NODES], self.shown.changes.get(NODES, {})
        now = {n: before.get(n) or self._pending(known[n]) for n in names if n in known and known[n].usable}
        if changed := before.keys() ^ now.keys():
            self.shown.changes = {NODES: now}
            self._store.notify_listeners({NODES: {name: self.shown[NODES].get(name) for name in changed}})

    def _pending(self, node: NodeRecord) -> NodeRecord:
        verdict = replace(node.verdict, state=State.PENDING, reason=f"{UNCONFIRMED}; it was {node.state}")
        return replace(node, verdict=verdict, since=self._store.now(), unconfirmed=True)

    def _show_bad_news(self, changes: Changes) -> None:
        """Stops showing a node as pending once it is known to be worse than that."""
        for name, node in changes.get(NODES, {}).items():
            if not node or not (node.unconfirmed or node.usable):
                self.shown.changes.get(NODES, {}).pop(name, None)

    def _save(self, tx: Transaction) -> None:
        """Stores what was kept in memory. It begins each transaction, so no permit is judged on old records."""
        held, events = dict(self.unsaved.changes.get(CONNECTIONS, {})), list(self._events)
        if not held:
            return
        nodes = dict(self.unsaved.changes[NODES])
        for name, conn in held.items():
            stored = tx[CONNECTIONS].get(name, NodeConnection())
            if conn and stored.greeted <= conn.greeted:  # else it has moved to another hub since
                cursors = {key: getattr(stored, key) for key in ("cursor", "cursor_time", "highest")}
                tx[CONNECTIONS][name], tx[NODES][name] = replace(conn, **cursors), nodes[name]
                brake.end_permit_if_done(tx, name)
        tx.events += events
        tx.causes_changed = True
        tx.after_commit.append(partial(self._drop, nodes, held, len(events)))

    def _drop(self, nodes: dict[str, Any], conns: dict[str, Any], events: int) -> None:
        """Drops from memory what has just been stored, unless it has changed again since."""
        held = self.unsaved.changes
        for name in conns:
            if held[NODES][name] is nodes[name] and held[CONNECTIONS][name] is conns[name]:
                del held[NODES][name], held[CONNECTIONS][name]
        for _ in range(min(events, len(self._events))):
            self._events.popleft()
        self._store.notify_listeners({table: {name: self.unsaved[table].get(name) for name in conns} for table in held})
