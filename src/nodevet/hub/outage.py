"""Keeps the fleet's state true while the database can't be written, and stores it afterwards."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from nodevet.errors import StoreError
from nodevet.hub import brake
from nodevet.hub.records import NODES, TIES, NodeConnection, NodeRecord
from nodevet.hub.storage import Changes, HubStore, Turn
from nodevet.hub.storage.shelves import Layer
from nodevet.model import State

MAX_EVENTS = 100_000  # of the hub's own; those of the nodes wait on the nodes
UNCONFIRMED = "not heard by this hub, which cannot use its database"
T = TypeVar("T")


class Outage:
    def __init__(self, store: HubStore) -> None:
        self.unsaved = Layer(store.view)  # with what nodes have said since
        self.shown = Layer(self.unsaved)  # and with no node usable that we can't vouch for
        self._store = store
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        store.first_steps.append(self._save)
        store.listeners.append(self._confirm)

    async def change(self, step: Callable[[Turn], T], otherwise: Callable[[Turn], T]) -> tuple[T, bool]:
        """Stores `step`, or else applies `otherwise` in memory. Also returns whether it was stored."""
        if not self._store.trouble:
            try:
                return await self._store.change(step, wait_for_commit=False), True
            except StoreError:
                pass
        turn = Turn(self.unsaved, {}, None, self._store.now())
        result = otherwise(turn)
        names = {*turn.changes.get(NODES, ()), *turn.changes.get(TIES, ())}
        self._events.extend(turn.events)
        self.hold(names, turn)
        return result, False

    def hold(self, names: Collection[str], source: Turn | Layer) -> None:
        """A node and its tie are held together. Listeners hear of them now, and again once they are stored."""
        changes: Changes = {NODES: {n: source[NODES].get(n) for n in names}}
        changes[TIES] = {n: source[TIES].get(n) for n in names}
        if names:
            self.unsaved.take(changes)
            self._store.tell(changes)

    def doubt(self, names: Collection[str]) -> None:
        """Shows exactly these nodes as pending, if they were usable."""
        known, before = self.unsaved[NODES], self.shown.changes.get(NODES, {})
        now = {n: before.get(n) or self._pending(known[n]) for n in names if n in known and known[n].usable}
        if changed := before.keys() ^ now.keys():
            self.shown.changes = {NODES: now}
            self._store.tell({NODES: {name: self.shown[NODES].get(name) for name in changed}})

    def _pending(self, node: NodeRecord) -> NodeRecord:
        verdict = replace(node.verdict, state=State.PENDING, reason=f"{UNCONFIRMED}; it was {node.state}")
        return replace(node, verdict=verdict, since=self._store.now(), unconfirmed=True)

    def _confirm(self, changes: Changes) -> None:
        """Bad news is shown at once."""
        for name, node in changes.get(NODES, {}).items():
            if not node or not (node.unconfirmed or node.usable):
                self.shown.changes.get(NODES, {}).pop(name, None)

    def _save(self, turn: Turn) -> None:
        """Begins each turn, so that no permit is judged without what was heard meanwhile."""
        held, events = dict(self.unsaved.changes.get(TIES, {})), list(self._events)
        if not held:
            return
        nodes = dict(self.unsaved.changes[NODES])
        for name, tie in held.items():
            stored = turn[TIES].get(name, NodeConnection())
            if tie and stored.greeted <= tie.greeted:  # else it has moved to another hub since
                cursors = {key: getattr(stored, key) for key in ("cursor", "cursor_time", "highest")}
                turn[TIES][name], turn[NODES][name] = replace(tie, **cursors), nodes[name]
                brake.take_back(turn, name)
        turn.events += events
        turn.stirred = True
        turn.after_commit.append(partial(self._drop, nodes, held, len(events)))

    def _drop(self, nodes: dict[str, Any], ties: dict[str, Any], events: int) -> None:
        """All but what has changed again since."""
        held = self.unsaved.changes
        for name in ties:
            if held[NODES][name] is nodes[name] and held[TIES][name] is ties[name]:
                del held[NODES][name], held[TIES][name]
        for _ in range(min(events, len(self._events))):
            self._events.popleft()
        self._store.tell({shelf: {name: self.unsaved[shelf].get(name) for name in ties} for shelf in held})
