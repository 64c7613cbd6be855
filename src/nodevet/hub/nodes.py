"""Updates a node's records from its messages, and when it falls silent."""

import contextlib
import math
import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nodevet.api.fleet import SILENT
from nodevet.hub import history
from nodevet.hub.packing import MEASUREMENTS
from nodevet.hub.records import CONNECTIONS, NODES, ORDERS, PERMITS, NodeConnection, NodeRecord, NodeReport
from nodevet.hub.sharing import share_verdict
from nodevet.hub.since import correct_since, find_causes, find_since, is_unbroken, keep_fault_times
from nodevet.hub.storage import Transaction
from nodevet.model import Event, EventType, Verdict

NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


def normalize_verdict(verdict: Verdict, name: str, skew: timedelta, now: datetime) -> Verdict:
    """The verdict as the hub keeps it: by the hub's clock, and without evidence."""
    ours = partial(_shifted, skew=skew, otherwise=now)
    verdict = replace(
        verdict,
        node=name,
        # JSON has only finite numbers.
        checks=tuple(c if math.isfinite(c.duration_ms) else replace(c, duration_ms=0.0) for c in verdict.checks),
        faults=tuple(replace(f, since=min(ours(f.since), now), evidence="") for f in verdict.faults),
        silences=tuple(replace(silence, until=ours(silence.until)) for silence in verdict.silences),
        holds=tuple(replace(hold, until=ours(hold.until)) for hold in verdict.holds),
        maintenance=verdict.maintenance and replace(verdict.maintenance, until=ours(verdict.maintenance.until)),
    )
    return share_verdict(verdict)


def apply_report(tx: Transaction, name: str, report: NodeReport) -> None:
    unbroken = is_unbroken(tx, name, old := tx[NODES].get(name))
    verdict = keep_fault_times(old, report.verdict, unbroken=unbroken)
    causes = find_causes(old, verdict, unbroken=unbroken)
    node = replace(old or NodeRecord(verdict=verdict, since=tx.now), verdict=verdict, silent=False, causes=causes)
    node = replace(node, version=report.version, boot_id=report.boot_id)
    # An agent that has just started has no labels yet.
    node = replace(node, labels=report.labels or (node.labels if verdict.starting else {}))
    node = replace(node, facts=report.facts or (node.facts if verdict.starting else {}))
    if verdict.maintenance:
        node = replace(node, maintenance=verdict.maintenance)
    elif node.maintenance and not any(order.changed is None for order in tx[ORDERS].get(name, ())):
        ended = replace(node.maintenance, until=min(node.maintenance.until, tx.now))
        node = replace(node, maintenance=None if node.usable else ended)
    if old and old.silent:
        history.record_action(tx, name, "heard", f"heard again, and {node.state}")
    _store_node(tx, name, old, replace(node, since=find_since(old, node, tx.now, unbroken=unbroken)))


def add_events(tx: Transaction, name: str, events: Sequence[Event], skew: timedelta) -> Event | None:
    """Stores a node's new events. If a gap comes first, it returns that and leaves it to the caller to store."""
    conn, origins = tx[CONNECTIONS][name], [history.origin_of(event) for event in events]
    # Only an agent whose store was lost or put back, or that shares its name, sends ids that we have passed.
    had = history.find_stored(tx, name, origins) if events[0].id <= conn.highest else set()
    gap, added = None, []
    for place, (event, origin) in enumerate(zip(events, origins, strict=True)):
        event = replace(event, time=min(_shifted(event.time, skew, tx.now), tx.now))
        if place == 0 and event.type is EventType.GAP:
            gap = event if had.isdisjoint(origins[:2]) else None  # else our cursor was another agent's
        elif origin not in had:
            history.add_event(tx, name, event, origin)
            added.append(event)
    correct_since(tx, name, added)
    tx[CONNECTIONS][name] = replace(
        conn, cursor=events[-1].id, cursor_time=events[-1].time.timestamp(), highest=max(conn.highest, events[-1].id)
    )
    return gap


def mark_silent(tx: Transaction, name: str, after: object, heard: datetime) -> None:
    """Marks a node as silent since it was last `heard`."""
    tx[CONNECTIONS][name] = replace(tx[CONNECTIONS][name], hub="", session=0, streams=())
    if not (old := tx[NODES].get(name)):
        return
    history.record_action(tx, name, SILENT, f"no heartbeat for {after}")
    # Planned work, or the reboot that we allowed, explains it.
    expected = old.in_maintenance(tx.now) or name in tx[PERMITS]
    causes = old.causes | ({} if expected else {SILENT: heard})
    _store_node(tx, name, old, replace(old, silent=True, since=heard, causes=causes, name_clash=""))


def forget(tx: Transaction, names: Collection[str], by: str, reason: str) -> None:
    """Removes nodes. Their history and cursors stay, so that no event is doubled if they come back."""
    for name in names:
        del tx[NODES][name], tx[ORDERS][name], tx[MEASUREMENTS][name]  # a permit runs out by itself
        tx[CONNECTIONS][name] = replace(tx[CONNECTIONS].get(name, NodeConnection()), hub="", session=0, streams=())
        history.record_action(tx, name, "forgotten", "forgotten", by, reason)
    tx.causes_changed = True


def _store_node(tx: Transaction, name: str, old: NodeRecord | None, node: NodeRecord) -> None:
    tx.causes_changed |= node.causes != (old.causes if old else {}) or bool(old and old.maintenance != node.maintenance)
    tx.causes_changed |= bool(old and old.disruptive_causes != node.disruptive_causes)
    tx[NODES][name] = node


def _shifted(time: datetime, skew: timedelta, otherwise: datetime) -> datetime:
    with contextlib.suppress(OverflowError):
        if 1971 <= (shifted := time + skew).year < 3000:
            return shifted
    return otherwise
