"""Counts the events that may count against a node, as they are stored.

A tally's `what` is `passed USER` or `failed USER`, or for a fault `KIND SECOND CAUSE`. A fault keeps its time, since
only later is it known whether many nodes had it at once. The node "" has each user's jobs in the whole fleet.
"""

from collections import Counter

import msgspec

from nodevet.api.fleet import SILENT, NodeEvent
from nodevet.hub.records import INCIDENTS, NODES, NodeRecord, cause_of
from nodevet.hub.storage import Transaction, tables
from nodevet.hub.storage.database import upsert
from nodevet.model import Culprit, EventType, Severity, one_line

DAY = 86400
FLEET = ""
PASSED, FAILED = "passed ", "failed "  # of one length, for the queries
OUT, XID, REPAIR = "out", "xid", "repair"
_decode = msgspec.json.Decoder(NodeEvent).decode


def count_events(tx: Transaction) -> None:
    counts: Counter[tuple[int, str, str]] = Counter()
    nodes = tx[NODES]
    for row in tx.events:
        if not (node := nodes.get(row["node"])) or node.in_maintenance(tx.now):
            continue
        event, second = _decode(row["data"]), int(row["time"])
        if event.type is EventType.JOB:
            if what := _job_tally(tx, event):
                counts.update((second // DAY, name, what) for name in (event.node, FLEET))
        elif kind := _fault_kind(event, node):
            cause = cause_of(event)
            counts[second // DAY, event.node, f"{kind} {second} {cause}"] += 1
    rows = [{"day": day, "node": name, "what": what, "count": count} for (day, name, what), count in counts.items()]
    if rows:
        upsert(tx.connection, tables.tallies, rows, adding=True)


def _job_tally(tx: Transaction, event: NodeEvent) -> str | None:
    # A job that its scheduler ended has no status, and counts only if the node was at fault.
    if (event.status is None and event.culprit is not Culprit.NODE) or event.culprit is Culprit.SHARED:
        return None
    if event.culprit is Culprit.NODE and any(event.node in each.nodes for each in tx[INCIDENTS].values()):
        return None
    return (PASSED if event.status == 0 else FAILED) + one_line(event.user or event.by, 100)


def _fault_kind(event: NodeEvent, node: NodeRecord) -> str | None:
    if event.type is EventType.ACTION:
        unexpected = event.code == SILENT and SILENT in node.causes
        return OUT if unexpected else REPAIR if event.code == "repair" else None
    worse = event.type is EventType.CHANGED and event.was is Severity.WARNING
    excused = event.shared or event.observed or event.silenced or event.capped
    if not (worse or event.type is EventType.OPENED) or excused:
        return None
    return OUT if event.severity is Severity.CRITICAL else XID if event.code.startswith("xid-") else None
