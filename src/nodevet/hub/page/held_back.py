"""Why the hub gives a node no permit to evict, reset or reboot."""

from datetime import datetime

from msgspec import Struct

from nodevet.hub import brake
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import INCIDENTS, NODES


class Obstruction(Struct, frozen=True):
    """One reason for which a node's repairs must wait."""

    sentence: str
    command: tuple[str, ...] = ()  # the words after `nodevet fleet` that end it
    since: datetime | None = None


def list_obstructions(viewer: Viewer, name: str) -> list[Obstruction]:
    """A pause is told of every node. The rest only if the node has a fault that may need a permit."""
    hub, found = viewer.hub, []
    node, limits = hub.view[NODES][name], brake.brake_status(hub.view, hub.store.now(), hub.options)
    if pause := limits.paused:
        why = f": {pause.reason}" if pause.reason and not viewer.guest else ""
        found.append(
            Obstruction(f"Repairs are paused for the whole fleet, by {pause.by}{why}", ("resume",), pause.since)
        )
    held = "Its repairs are held back"
    if not node.silent and node.verdict.is_capped:
        found.append(Obstruction(f"{held} while max_out keeps it in service"))
    if node.silent or not (causes := node.disruptive_causes):
        return found
    for incident in hub.view[INCIDENTS].values():
        if incident.cause in causes and not incident.agreed_by and name in incident.nodes:
            sentence = f"{held} until an operator agrees to incident {incident.id}"
            found.append(Obstruction(sentence, ("agree", str(incident.id))))
    if node.name_clash:
        found.append(Obstruction(f"{held} until only one agent has its name"))
    if not any(permit.node == name for permit in limits.permits):
        if len(limits.permits) >= limits.at_once:
            found.append(Obstruction(f"{held}: the limit of {limits.at_once} at once is reached"))
        if limits.this_hour >= limits.per_hour:
            found.append(Obstruction(f"{held}: the limit of {limits.per_hour} an hour is reached"))
    return found
