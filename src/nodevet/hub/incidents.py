"""Groups the same fault on many nodes within minutes into one incident. Capped nodes always make one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.fleet import SILENT
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.hub import history
from nodevet.hub.cause_groups import common_message
from nodevet.hub.cliques import PLACES
from nodevet.hub.in_common import find_in_common
from nodevet.hub.records import CLAIMS, FLEET, INCIDENTS, NODES, Fleet, Incident, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction
from nodevet.model import Fault, format_utc

GROWTH = 0.05  # of the fleet, after which what an incident's nodes share is worked out anew
_Hit = tuple[datetime, str]
_Times = dict[str, datetime]  # by node: when its fault began


class Agreements:
    """Says whether an operator has agreed that a node goes out."""

    def __init__(self, incidents: Iterable[Incident], within: timedelta) -> None:
        self._agreed = [(each, set(each.nodes)) for each in incidents if each.agreed_by]
        self._within = within

    def cover(self, name: str, causes: Mapping[str, datetime]) -> bool:
        return any(
            each.cause in causes and (name in members or _may_join(each, causes[each.cause], self._within))
            for each, members in self._agreed
        )


def update_incidents(tx: Transaction, options: HubOptions) -> None:
    open_ones = sorted(tx[INCIDENTS].values(), key=lambda each: each.id)
    if not (tx.causes_changed or (open_ones and any(_is_outgrown(each, len(tx[NODES])) for each in open_ones))):
        return
    tx.causes_changed = False
    nodes, within = tx[NODES].copy(), timedelta(seconds=options.incident_within)
    hits: dict[str, _Times] = {}
    for name, node in nodes.items():
        for cause, since in node.causes.items():
            hits.setdefault(cause, {})[name] = min(since, node.since) if cause == SILENT else since
    capped: dict[str, set[str]] = {}
    for name, claim in tx[CLAIMS].copy().items():
        for cause, since in claim.causes.items() if name in nodes else ():
            hits.setdefault(cause, {})[name] = since
            if claim.capped:
                capped.setdefault(cause, set()).add(name)
    for incident in _with_capping(open_ones, capped):
        members = _take_members(incident, hits.get(incident.cause, {}), within)
        _update(tx, incident, members, capped.get(incident.cause, ()), nodes)
    for cause, unassigned in hits.items():
        times = sorted((since, name) for name, since in unassigned.items() if not nodes[name].in_maintenance(tx.now))
        if not capped.get(cause, set()).isdisjoint(unassigned):
            _open(tx, cause, unassigned, capped[cause], nodes)
            continue
        while burst := _find_burst(times, options.incident_nodes, within):
            _open(tx, cause, {name: since for since, name in burst}, (), nodes)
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
    tx[INCIDENTS][str(number)] = incident = replace(get_open(tx[INCIDENTS], number), agreed_by=by)
    said = f"the nodes of incident {number} may {'go out, and may ' * incident.capping}have permits"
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


def _with_capping(incidents: Sequence[Incident], capped: Collection[str]) -> list[Incident]:
    """Marks one incident for each cause that has capped nodes. It chooses its members before the others that wait."""
    marked, unmarked = [], set(capped) - {each.cause for each in incidents if each.capping}
    for incident in incidents:
        if incident.cause in unmarked and not incident.agreed_by:
            unmarked.remove(incident.cause)
            incident = replace(incident, capping=True)
        marked.append(incident)
    return sorted(marked, key=lambda each: (not each.agreed_by, not each.capping))


def _may_join(incident: Incident, since: datetime, within: timedelta) -> bool:
    return incident.capping or incident.first - within <= since <= incident.last + within


def _take_members(incident: Incident, unassigned: _Times, within: timedelta) -> _Times:
    """Moves an incident's nodes out of `unassigned`. Unless it caps, the same fault days later is not part of it."""
    members, had = {}, set(incident.nodes)
    for since, name in sorted((since, name) for name, since in unassigned.items()):
        if name in had or _may_join(incident, since, within):
            members[name] = unassigned.pop(name)
            if not incident.first <= since <= incident.last:
                incident = replace(incident, first=min(incident.first, since), last=max(incident.last, since))
    return members


def _update(
    tx: Transaction, incident: Incident, members: _Times, capped: Collection[str], nodes: Mapping[str, NodeRecord]
) -> None:
    """Stores the incident with these members, or closes it."""
    cause = incident.cause
    if not members:
        del tx[INCIDENTS][str(incident.id)]
        other = next((each for each in tx[INCIDENTS].values() if each.capping and each.cause == cause), None)
        how = f"is now part of incident {other.id}" if other and incident.nodes[0] in other.nodes else "is over"
        history.record_action(tx, "", "incident-closed", f"incident {incident.id} {how}: {cause}")
        return
    # What they have in common is not judged as it shrinks: any two that are left would share much.
    if not members.keys() <= set(incident.nodes) or _is_outgrown(incident, len(nodes)):
        faults = _find_faults(cause, members, nodes)
        incident = replace(
            incident,
            message=common_message({fault.message for fault in faults}) if faults else "no heartbeat",
            shared=find_in_common(cause, faults, members, nodes, tx[PLACES].copy()),
            fleet_size=len(nodes),
        )
    first = min(incident.first, *members.values())
    tx[INCIDENTS][str(incident.id)] = replace(
        incident,
        opened=first,
        first=first,
        last=max(incident.last, *members.values()),
        nodes=tuple(members),
        capped=tuple(name for name in members if name in capped),
        disruptive=any(cause in nodes[name].disruptive_causes for name in members),
    )


def _open(
    tx: Transaction, cause: str, members: _Times, capped: Collection[str], nodes: Mapping[str, NodeRecord]
) -> None:
    fleet, first = tx[FLEET].get("", Fleet()), min(members.values())
    tx[FLEET][""] = fleet = replace(fleet, incidents=fleet.incidents + 1)
    empty = Incident(id=fleet.incidents, cause=cause, message="", opened=first, first=first, last=first, nodes=())
    _update(tx, replace(empty, capping=bool(capped)), members, capped, nodes)
    said = f"incident {fleet.incidents}: {cause} on {fold(members)}, since {format_utc(first)}"
    history.record_action(tx, "", "incident", said)


def _is_outgrown(incident: Incident, fleet_size: int) -> bool:
    return abs(fleet_size - incident.fleet_size) > GROWTH * incident.fleet_size


def _find_faults(cause: str, names: Iterable[str], nodes: Mapping[str, NodeRecord]) -> list[Fault]:
    faults = (fault for name in names for fault in nodes[name].verdict.faults)
    return [fault for fault in faults if (fault.stops_work or fault.capped) and cause_of(fault) == cause]
