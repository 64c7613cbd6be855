"""Works out when a node's state began."""

from datetime import datetime

from nodevet.hub.records import NodeRecord


def find_since(old: NodeRecord | None, node: NodeRecord, now: datetime) -> datetime:
    return old.since if old and old.state == node.state else now
