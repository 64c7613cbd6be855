"""Keeps track of the few nodes that the status says anything about, so that it need not go through all."""

from functools import cache

from nodevet.api.fleet import NoteGroup, OperatorNote
from nodevet.hub.notes import NOTES, group_notes
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import Changes, HubStore, View
from nodevet.model import State


class StatusIndex:
    """Notes which nodes change, and looks at those only when it is asked."""

    def __init__(self, store: HubStore, view: View) -> None:
        self._view = view
        self._changed = set(view[NODES])
        self._notable: dict[str, NodeRecord] = {}
        self._note_groups: dict[OperatorNote, NoteGroup] | None = None
        self._forgotten: set[str] = set()  # the nodes whose notes are left out of the groups
        store.listeners.append(self._on_change)

    def notable_nodes(self) -> dict[str, NodeRecord]:
        """Returns every node but those that are healthy, with nothing more to say. Don't change the result."""
        nodes = self._view[NODES]
        while self._changed:
            if (node := nodes.get(name := self._changed.pop())) and _is_notable(node):
                self._notable[name] = node
            else:
                self._notable.pop(name, None)
        return self._notable

    def note_groups(self) -> dict[OperatorNote, NoteGroup]:
        """Returns the notes of all nodes that are in the fleet."""
        if self._note_groups is None:
            nodes, noted = self._view[NODES], self._view[NOTES]
            self._forgotten = {name for name in noted if name not in nodes}
            self._note_groups = group_notes(self._view, noted.keys() - self._forgotten)
        return self._note_groups

    def _on_change(self, changes: Changes) -> None:
        nodes = changes.get(NODES, {})
        self._changed.update(nodes)
        if NOTES in changes or any(node is None or name in self._forgotten for name, node in nodes.items()):
            self._note_groups = None


@cache
def index_of(store: HubStore, view: View) -> StatusIndex:
    """Returns the hub's one index, which is made when the status is first asked for."""
    return StatusIndex(store, view)


def _is_notable(node: NodeRecord) -> bool:
    verdict = node.verdict
    more = node.maintenance or node.name_clash or verdict.would_be or verdict.holds or verdict.reload_error
    return node.silent or verdict.state is not State.HEALTHY or bool(more)
