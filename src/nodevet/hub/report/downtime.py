"""Records what the report needs and no agent's event tells: a node's size, and what a verdict alone shows."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from nodevet.hub import history
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.report import index
from nodevet.hub.report.marks import FAULT_EFFECT, NO_FAULTS, Mark
from nodevet.hub.report.present import opening_mark
from nodevet.hub.report.timeline import fault_key
from nodevet.hub.storage import RecordTable, Transaction
from nodevet.model import Event, EventType, Fault, Severity

MAX_UNTOLD = 20  # of one node


class Membership(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A node's place in the fleet. It outlasts `fleet forget`, as the node's history does."""

    joined: datetime  # when the hub first had it, or had it again
    gpus: int = 0  # the most that it has listed
    left: datetime | None = None
    effects: tuple[tuple[str, str], ...] = ()  # of its critical faults, by their keys
    untold: tuple[Mark, ...] = ()  # the faults that only its verdicts have shown; `until` is set once one has ended


MEMBERS = RecordTable("members", Membership)  # by node


def record_downtime(tx: Transaction) -> None:
    members, nodes = tx[MEMBERS], tx[NODES]
    for name, node in [(name, node) for table, name, node in tx.own_changes() if table is NODES]:
        old = members.get(name)
        if node:
            members[name] = _follow(tx, name, old, node)
        elif old:
            members[name] = Membership(
                joined=old.joined, gpus=old.gpus, left=tx.now, untold=_end_untold(old, (), tx.now)
            )
    for row in tx.events:
        if (
            row["type"] in (EventType.OPENED, EventType.CHANGED)
            and (member := members.get(row["node"]))
            and member.untold
        ):
            untold = tuple(mark for mark in member.untold if mark.code != row["code"] or 0 < mark.until < row["time"])
            members[row["node"]] = replace(member, untold=untold)
    # The events that ended a fault may have been in a gap.
    for name in {row["node"] for row in tx.events if row["type"] == EventType.GAP}:
        if (node := nodes.get(name)) and not any(f.severity is Severity.CRITICAL for f in node.verdict.faults):
            history.record_action(tx, name, NO_FAULTS, "some events are lost; no critical fault is open now")


def _follow(tx: Transaction, name: str, old: Membership | None, node: NodeRecord) -> Membership:
    before, effects = dict(old.effects) if old else {}, {}
    untold = list(_end_untold(old, node.verdict.faults, tx.now)) if old else []
    for fault in node.verdict.faults:
        if fault.severity is Severity.CRITICAL:
            key = " ".join(fault_key(fault.check, fault.subject, fault.code))
            # An Xid that two checks see goes to the other one if the first is silenced.
            effects[key] = f"{fault.check} {'observed' if fault.observed else 'enforced'}"
            if key not in before and fault.stops_work:
                untold.append(opening_mark(fault, fault.since.timestamp()))
            if before.get(key, effects[key]) != effects[key]:
                history.add_event(tx, name, _effect_event(fault, tx.now))
    joined = min(node.since, tx.now) if not old else tx.now if old.left else old.joined
    gpus = max(len(node.verdict.gpus), old.gpus if old else 0)
    return Membership(joined=joined, gpus=gpus, effects=tuple(effects.items()), untold=tuple(untold[-MAX_UNTOLD:]))


def _end_untold(member: Membership, faults: Sequence[Fault], now: datetime) -> tuple[Mark, ...]:
    stopping = {(fault.subject, fault.code) for fault in faults if fault.stops_work}
    return tuple(
        mark if mark.until or (mark.subject, mark.code) in stopping else replace(mark, until=now.timestamp())
        for mark in member.untold
    )


def _effect_event(fault: Fault, now: datetime) -> Event:
    does = "stops work" if fault.stops_work else "stops no work"
    return Event(
        time=now,
        type=EventType.ACTION,
        code=FAULT_EFFECT,
        message=f"{fault.code} {does} now",
        check=fault.check,
        subject=fault.subject,
        observed=fault.observed,
        silenced=fault.silenced,
        by=history.HUB,
    )


def drop_former_members(tx: Transaction, keep_for: float) -> None:
    """Drops all that is kept of the nodes that were forgotten before the history begins."""
    members = tx[MEMBERS]
    names = [
        name for name, each in members.copy().items() if each.left and (tx.now - each.left).total_seconds() > keep_for
    ]
    for name in names:
        del members[name]
    index.drop_nodes(tx.connection, names)
