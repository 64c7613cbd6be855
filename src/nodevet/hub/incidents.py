"""Groups the same fault on many nodes within minutes into one incident."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.hub import history
from nodevet.hub.records import FLEET, INCIDENTS, NODES, Fleet, Incident, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction
from nodevet.model import Subject

_Hit = tuple[datetime, str]


def update_incidents(tx: Transaction, options: HubOptions) -> None:
    if not tx.causes_changed:
        return
    tx.causes_changed = False
    nodes, within = tx[NODES].copy(), timedelta(seconds=options.incident_within)
    hits: dict[str, dict[str, datetime]] = {}
    for name, node in nodes.items():
        for cause, since in node.causes.items():
            hits.setdefault(cause, {})[name] = since
    for incident in sorted(tx[INCIDENTS].values(), key=lambda each: each.id):
        _update_members(tx, incident, hits.get(incident.cause, {}), nodes, within)
    for cause, unassigned in hits.items():
        planned = {name for name in unassigned if nodes[name].in_maintenance(tx.now)}
        times = sorted((since, name) for name, since in unassigned.items() if name not in planned)
        while burst := _find_burst(times, options.incident_nodes, within):
            _open(tx, cause, burst, nodes)
            times = [hit for hit in times if hit[0] > burst[-1][0]]


def find_blocking(tx: Transaction, name: str, causes: set[str]) -> Incident | None:
    """Finds an incident that nobody has agreed to, and that one of this node's `causes` belongs to."""
    open_ones = tx[INCIDENTS].values()
    return next(
        (each for each in open_ones if each.cause in causes and not each.agreed_by and name in each.nodes), None
    )


def get_open(incidents: Mapping[str, Incident], number: object) -> Incident:
    if not (incident := incidents.get(str(number))):
        raise BadInput(f"no incident {number} is open; `nodevet fleet status` lists them")
    return incident


def agree(tx: Transaction, number: int, by: str, reason: str) -> str:
    tx[INCIDENTS][str(number)] = replace(get_open(tx[INCIDENTS], number), agreed_by=by)
    said = f"the nodes of incident {number} may have permits"
    history.record_action(tx, "", "incident-agreed", said, by, reason)
    return said


def _find_burst(times: Sequence[_Hit], least: int, within: timedelta) -> Sequence[_Hit]:
    """Finds the first `least` faults that lie close enough together, and those that follow with no longer gap."""
    for start in range(len(times) - least + 1):
        if times[start + least - 1][0] - times[start][0] <= within:
            end = start + least
            while end < len(times) and times[end][0] - times[end - 1][0] <= within:
                end += 1
            return times[start:end]
    return ()


def _update_members(
    tx: Transaction,
    incident: Incident,
    unassigned: dict[str, datetime],
    nodes: Mapping[str, NodeRecord],
    within: timedelta,
) -> None:
    """Moves an incident's nodes out of `unassigned`, or closes it. The same fault days later is not part of it."""
    members, had, first, last = [], set(incident.nodes), incident.first, incident.last
    for since, name in sorted((since, name) for name, since in unassigned.items()):
        if name in had or first - within <= since <= last + within:
            members.append(name)
            first, last = min(first, since), max(last, unassigned.pop(name))
    if not members:
        del tx[INCIDENTS][str(incident.id)]
        history.record_action(tx, "", "incident-closed", f"incident {incident.id} is over: {incident.cause}")
    elif (disruptive := _is_disruptive(incident.cause, members, nodes)) != incident.disruptive or set(members) != had:
        # What they share is judged as it grows: any two that are left would share much.
        shared = _in_common(incident.cause, members, nodes) if set(members) - had else incident.shared
        tx[INCIDENTS][str(incident.id)] = replace(
            incident, nodes=tuple(members), first=first, last=last, shared=shared, disruptive=disruptive
        )


def _open(tx: Transaction, cause: str, burst: Sequence[_Hit], nodes: Mapping[str, NodeRecord]) -> None:
    fleet, names = tx[FLEET].get("", Fleet()), tuple(name for _, name in burst)
    tx[FLEET][""] = fleet = replace(fleet, incidents=fleet.incidents + 1)
    faults = [fault for fault in nodes[names[0]].verdict.faults if cause_of(fault) == cause]
    tx[INCIDENTS][str(fleet.incidents)] = Incident(
        id=fleet.incidents,
        cause=cause,
        message=faults[0].message if faults else "no heartbeat",
        disruptive=_is_disruptive(cause, names, nodes),
        opened=tx.now,
        first=burst[0][0],
        last=burst[-1][0],
        nodes=names,
        shared=_in_common(cause, names, nodes),
    )
    history.record_action(tx, "", "incident", f"incident {fleet.incidents}: {cause} on {fold(names)}")


def _is_disruptive(cause: str, names: Sequence[str], nodes: Mapping[str, NodeRecord]) -> bool:
    return any(cause in nodes[name].disruptive_causes for name in names)


def _in_common(cause: str, names: Sequence[str], nodes: Mapping[str, NodeRecord]) -> tuple[str, ...]:
    subjects = [fault.subject for fault in nodes[names[0]].verdict.faults if cause_of(fault) == cause]
    things = [subject.replace(":", " ", 1) for subject in subjects[:1] if ":" in subject and subject in cause]
    for label, words in ((CLIQUE, "NVLink clique"), (DRIVER, "driver")):
        values = {nodes[name].labels.get(label, "") for name in names}
        if len(values) != 1 or not (value := values.pop()):
            continue
        # What the whole fleet has explains nothing, unless the fault is a GPU's.
        if any(map(Subject.is_gpu, subjects)) or any(node.labels.get(label) != value for node in nodes.values()):
            things.append(f"{words} {value}")
    return tuple(things)
