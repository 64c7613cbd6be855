"""The same fault on many nodes within minutes is one incident."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.hub import history
from nodevet.hub.options import HubOptions
from nodevet.hub.records import FLEET, INCIDENTS, NODES, Fleet, Incident, NodeRecord, cause_of
from nodevet.hub.storage import Turn
from nodevet.model import Subject

_Hit = tuple[datetime, str]


def review(turn: Turn, options: HubOptions) -> None:
    if not turn.stirred:
        return
    turn.stirred = False
    nodes, within = turn[NODES].copy(), timedelta(seconds=options.incident_within)
    hits: dict[str, dict[str, datetime]] = {}
    for name, node in nodes.items():
        for cause, since in node.causes.items():
            hits.setdefault(cause, {})[name] = since
    for incident in sorted(turn[INCIDENTS].values(), key=lambda each: each.id):
        _follow(turn, incident, hits.get(incident.cause, {}), nodes, within)
    for cause, loose in hits.items():
        planned = {name for name in loose if nodes[name].in_maintenance(turn.now)}
        times = sorted((since, name) for name, since in loose.items() if name not in planned)
        while crowd := _crowd(times, options.incident_nodes, within):
            _open(turn, cause, crowd, nodes)
            times = [hit for hit in times if hit[0] > crowd[-1][0]]


def holding(turn: Turn, name: str, causes: set[str]) -> Incident | None:
    """The incident that nobody has agreed to, and that one of this node's `causes` belongs to."""
    open_ones = turn[INCIDENTS].values()
    return next(
        (each for each in open_ones if each.cause in causes and not each.agreed_by and name in each.nodes), None
    )


def named(incidents: Mapping[str, Incident], number: object) -> Incident:
    if not (incident := incidents.get(str(number))):
        raise BadInput(f"no incident {number} is open; `nodevet fleet status` lists them")
    return incident


def agree(turn: Turn, number: int, by: str, reason: str) -> str:
    turn[INCIDENTS][str(number)] = replace(named(turn[INCIDENTS], number), agreed_by=by)
    said = f"the nodes of incident {number} may have permits"
    history.tell(turn, "", "incident-agreed", f"{said}{reason and ': '}{reason}", by)
    return said


def _crowd(times: Sequence[_Hit], least: int, within: timedelta) -> Sequence[_Hit]:
    """The first `least` that lie close enough together, and those that follow with no longer gap."""
    for start in range(len(times) - least + 1):
        if times[start + least - 1][0] - times[start][0] <= within:
            end = start + least
            while end < len(times) and times[end][0] - times[end - 1][0] <= within:
                end += 1
            return times[start:end]
    return ()


def _follow(
    turn: Turn, incident: Incident, loose: dict[str, datetime], nodes: Mapping[str, NodeRecord], within: timedelta
) -> None:
    """Takes its nodes out of `loose`. The same fault days later is not part of it."""
    members, had, first, last = [], set(incident.nodes), incident.first, incident.last
    for since, name in sorted((since, name) for name, since in loose.items()):
        if name in had or first - within <= since <= last + within:
            members.append(name)
            first, last = min(first, since), max(last, loose.pop(name))
    if not members:
        del turn[INCIDENTS][str(incident.id)]
        history.tell(turn, "", "incident-closed", f"incident {incident.id} is over: {incident.cause}")
    elif set(members) != had:
        # What they share is judged as it grows: any two that are left would share much.
        shared = _in_common(incident.cause, members, nodes) if set(members) - had else incident.shared
        turn[INCIDENTS][str(incident.id)] = replace(
            incident, nodes=tuple(members), first=first, last=last, shared=shared
        )


def _open(turn: Turn, cause: str, crowd: Sequence[_Hit], nodes: Mapping[str, NodeRecord]) -> None:
    fleet, names = turn[FLEET].get("", Fleet()), tuple(name for _, name in crowd)
    turn[FLEET][""] = fleet = replace(fleet, incidents=fleet.incidents + 1)
    faults = [fault for fault in nodes[names[0]].verdict.faults if cause_of(fault) == cause]
    turn[INCIDENTS][str(fleet.incidents)] = Incident(
        id=fleet.incidents,
        cause=cause,
        message=faults[0].message if faults else "no heartbeat",
        disruptive=any(not fault.shared for fault in faults),
        opened=turn.now,
        first=crowd[0][0],
        last=crowd[-1][0],
        nodes=names,
        shared=_in_common(cause, names, nodes),
    )
    history.tell(turn, "", "incident", f"incident {fleet.incidents}: {cause} on {fold(names)}")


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
