"""The fleet as a guest may see it: a user of the hub's host, who has no credentials and is no operator."""

from msgspec.structs import replace

from nodevet.api.fleet import History
from nodevet.api.privacy import event_for, public_verdict
from nodevet.hub.records import NodeRecord


def public_node(node: NodeRecord) -> NodeRecord:
    """The node without operators' notes or configuration values."""
    verdict = node.verdict
    in_maintenance = node.maintenance or verdict.maintenance
    if not (verdict.faults or verdict.silences or verdict.reload_error or verdict.repair or in_maintenance):
        return node  # most of a large fleet
    if verdict.maintenance:  # an agent of 0.1.0 puts the note into its reason
        verdict = replace(verdict, reason=verdict.reason.removesuffix(f": {verdict.maintenance.reason}"))
    maintenance = node.maintenance and replace(node.maintenance, reason="")
    return replace(node, verdict=public_verdict(verdict), maintenance=maintenance)


def public_history(history: History, user: str) -> History:
    """The page of history without operators' notes, configuration values or other users' jobs."""
    shown = (event_for(user, event) for event in history.events)
    return replace(history, events=tuple(event for event in shown if event))
