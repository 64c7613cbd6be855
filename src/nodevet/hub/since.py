"""Works out when a node's state and its faults began, which may be long before the hub hears of them."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from nodevet.hub.records import CONNECTIONS, NODES, NodeConnection, NodeRecord, cause_of
from nodevet.hub.storage import RecordTable, Transaction
from nodevet.model import Event, EventType, Fault, State, Verdict

LAST_ALIVE = RecordTable("last_alive", datetime)  # by hub. Heartbeats are not stored, so this stands in for them
ALIVE_EVERY, HUBS_KEPT = timedelta(seconds=10), 64
JITTER = timedelta(seconds=2)  # between two estimates of a node's clock skew


def is_unbroken(tx: Transaction, name: str, old: NodeRecord | None) -> bool:
    """Whether the hub has followed the node since its `old` record, and so has missed no change."""
    conn = tx[CONNECTIONS].get(name)
    return bool(old and not old.silent and not (conn and conn.greeted == tx.now.timestamp()))


def keep_fault_times(old: NodeRecord | None, verdict: Verdict, *, unbroken: bool) -> Verdict:
    """Gives each fault that is still open the time that it had, since the estimate of the clock's skew varies.

    After a break, a fault with a later time was cleared and has opened again.
    """
    if not (old and old.verdict.faults and verdict.faults):
        return verdict
    known = {_key(fault): fault.since for fault in old.verdict.faults}

    def keep(fault: Fault) -> Fault:
        before = known.get(_key(fault))
        return replace(fault, since=before) if before and (unbroken or fault.since <= before + JITTER) else fault

    return replace(verdict, faults=tuple(map(keep, verdict.faults)))


def find_causes(old: NodeRecord | None, verdict: Verdict, *, unbroken: bool) -> dict[str, datetime]:
    """What keeps work out, and since when. A cause lasts while any of the node's GPUs or ports has it."""
    causes: dict[str, datetime] = {}
    for fault in verdict.faults:
        if fault.stops_work:
            cause = cause_of(fault)
            causes[cause] = min(fault.since, causes.get(cause, fault.since))
    earlier = old.causes if old and unbroken else {}
    return {cause: min(since, earlier.get(cause, since)) for cause, since in causes.items()}


def find_since(old: NodeRecord | None, node: NodeRecord, now: datetime, *, unbroken: bool = True) -> datetime:
    """When the node's state began. If nothing tells that, it is `now`, and `correct_since` may do better."""
    same_state = old is not None and old.state == node.state
    if node.silent or not (faults := _reasons(node.verdict)):
        return old.since if old and same_state else now
    before = {(_key(fault), fault.since) for fault in old.verdict.faults if not fault.capped} if old else set()
    new = [fault.since for fault in faults if (_key(fault), fault.since) not in before]
    if old and old.verdict.state is node.verdict.state:
        lasting = {(_key(fault), fault.since) for fault in _reasons(old.verdict)}
        if same_state and (unbroken or any((_key(fault), fault.since) in lasting for fault in faults)):
            return min([old.since, *new])
        return min(fault.since for fault in faults)
    if old and node.verdict.state is State.DEGRADED and old.verdict.state is not State.HEALTHY:
        # It has got better, and its warnings may be older than that. A capped node is no better.
        return min((fault.since for fault in faults if fault.capped), default=now)
    return min(new, default=now)  # a known fault, such as a silenced one, stops work only from now on


def correct_since(tx: Transaction, name: str, events: Iterable[Event]) -> None:
    """Dates a state that no fault dates by the events that the hub had missed. Their times are by the hub's clock."""
    if not (node := tx[NODES].get(name)) or node.silent:
        return
    greeted = tx[CONNECTIONS][name].greeted
    missed = [event.time for event in events if event.time.timestamp() < greeted and _begins(event, node.verdict)]
    if missed and (node.since.timestamp() == greeted or missed[-1] > node.since + JITTER):
        tx[NODES][name] = replace(node, since=missed[-1])


def record_alive(tx: Transaction, hub: str) -> None:
    """Notes now and then that this hub runs, for the hub that later finds one of its nodes silent."""
    alive = tx[LAST_ALIVE]
    if hub not in alive or tx.now - alive[hub] >= ALIVE_EVERY:
        alive[hub] = tx.now
        for name in sorted(alive, key=alive.__getitem__)[:-HUBS_KEPT]:
            del alive[name]


def find_last_heard(tx: Transaction, conn: NodeConnection, heard: datetime | None, at_latest: datetime) -> datetime:
    """When a silent node was last heard. If its hub has stopped, `heard` is None, and that is when the hub last ran."""
    last = heard or tx[LAST_ALIVE].get(conn.hub, at_latest)
    return min(max(last, datetime.fromtimestamp(conn.greeted, UTC)), at_latest)


def _key(fault: Fault) -> tuple[str, str, str]:
    return fault.check, fault.subject, fault.code


def _reasons(verdict: Verdict) -> Sequence[Fault]:
    """The faults that give the node its state."""
    if verdict.state is State.UNHEALTHY:
        return [fault for fault in verdict.faults if fault.stops_work]
    return verdict.faults if verdict.state is State.DEGRADED else ()


def _begins(event: Event, verdict: Verdict) -> bool:
    """Whether such an event brings a node into the state that it has now."""
    action = event.code if event.type is EventType.ACTION else ""
    if verdict.state is State.HEALTHY:
        return event.type in (EventType.CLEARED, EventType.RETIRED) or action == "first-pass"
    if verdict.state is not State.PENDING:
        return False
    if verdict.maintenance:
        return action == "maintenance"
    return action in (("hold",) if verdict.closing_hold else ("boot", "maintenance-end"))
