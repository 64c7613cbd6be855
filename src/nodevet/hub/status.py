"""The fleet as people and programs see it.

A guest sees less. That is a user of the hub's host, who has no credentials and is no operator.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import asdict, replace

from nodevet.api.fleet import SILENT, STATES, FleetStatus, History, IncidentStatus, NodeStatus, OperatorNote
from nodevet.api.privacy import event_for, public_verdict
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.hub import brake, incidents, job_counts, notes, parts, status_index
from nodevet.hub.cause_groups import NodeCause, group_by_cause
from nodevet.hub.next_commands import next_commands
from nodevet.hub.records import INCIDENTS, NODES, Incident, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import HubStore, Transaction, View
from nodevet.model import CheckResult, Fault, Hold, HoldKind, JobCount, Outcome, Remedy, State, Verdict, one_line

LOSS_SHOWN_FOR = timedelta(days=7)
RETURN_SHOWN_FOR, RETURNS_SHOWN = timedelta(days=30), 10


def select(source: View | Transaction, text: str) -> list[str]:
    """Returns the nodes of a host list, `@all` or `@incident-7`. Each must be known."""
    text = text.strip().lower()
    if text == "@all":
        return sorted(source[NODES])
    if text.startswith("@incident-"):
        return sorted(incidents.get_open(source[INCIDENTS], text.removeprefix("@incident-")).nodes)
    if text.startswith("@") or not (names := hosts.expand(text)):
        raise BadInput("name the nodes as a host list such as gpu[001-064], or as @all or @incident-7")
    known = source[NODES]
    if unknown := [name for name in names if name not in known]:
        raise BadInput(f"the hub knows no node named {one_line(hosts.fold(unknown[:1000]), 200)}")
    return names


def select_for_history(view: View, text: str) -> list[str]:
    """Like `select`, but it accepts nodes that were forgotten, and an empty result means all."""
    if text.strip().lower() == "@all":
        return []
    return select(view, text) if text.strip().startswith("@") else hosts.expand(text)


def summary(
    store: HubStore, view: View, options: HubOptions, names: Iterable[str] | None = None, *, guest: bool = False
) -> FleetStatus:
    """The status of the named nodes, or of all. Plainly healthy nodes are only counted, and cost nothing."""
    now, lost, nodes, index = store.now(), store.history_lost, view[NODES], status_index.index_of(store, view)
    names = None if names is None else set(names)
    chosen = index.notable_nodes() if names is None else {name: nodes[name] for name in names}
    counts = count_states(chosen.values())
    counts[State.HEALTHY] += len(nodes if names is None else names) - len(chosen)
    braking = brake.brake_status(view, now, options)
    if guest:
        chosen = {name: public_node(node) for name, node in chosen.items()}
        braking = replace(braking, paused=braking.paused and replace(braking.paused, reason=""))
    listed = {name: node for name, node in chosen.items() if node.state != State.HEALTHY or node.in_maintenance(now)}
    observed = {name: node for name, node in chosen.items() if node.would_drain}
    noted = {} if guest else index.note_groups() if names is None else notes.group_notes(view, names)
    shown_notes = notes.most_relevant(view, noted, listed)
    returned = [gpu for gpu in parts.returned_gpus(view) if now - gpu.stays[-1].since < RETURN_SHOWN_FOR]
    open_incidents = sorted(view[INCIDENTS].values(), key=lambda each: each.id)
    return FleetStatus(
        time=now,
        counts=counts,
        causes=group_by_cause(_find_cause(name, node, now) for name, node in listed.items()),
        incidents=tuple(_incident_status(incident, nodes) for incident in open_incidents),
        brake=braking,
        not_returned=hosts.fold(name for name, node in chosen.items() if node.maintenance and node.not_returned(now)),
        trouble=store.trouble,
        name_clashes={name: node.name_clash for name, node in chosen.items() if node.name_clash},
        reload_failed=hosts.fold(name for name, node in chosen.items() if node.verdict.reload_error),
        history_lost=lost if lost and now - lost < LOSS_SHOWN_FOR else None,
        being_tested=hosts.fold(name for name, node in chosen.items() if node.verdict.holds and node.being_tested),
        would_drain=hosts.fold(observed),
        would_drain_causes=group_by_cause(_find_would_drain_cause(name, node) for name, node in observed.items()),
        jobs=job_counts.group_job_counts(view, (n for n, node in chosen.items() if node.maintenance), now, guest=guest),
        capped=hosts.fold(name for name, node in listed.items() if _is_capped(node)),
        notes=shown_notes,
        returned_gpus=tuple(gpu for gpu in returned if names is None or gpu.node in names)[:RETURNS_SHOWN],
        notes_left_out=len(noted) - len(shown_notes),
    )


def count_states(nodes: Iterable[NodeRecord]) -> dict[str, int]:
    return dict.fromkeys(STATES, 0) | Counter(node.state for node in nodes)


def node_status(node: NodeRecord, *, guest: bool = False, notes: tuple[OperatorNote, ...] = ()) -> NodeStatus:
    """One node as it is shown. `notes` are those that it has, and a guest doesn't get them."""
    node = public_node(node) if guest else node
    last = node.verdict
    fields = asdict(last)
    fields |= {"state": node.state, "since": node.since, "maintenance": node.maintenance}
    if node.silent or node.unconfirmed:
        why = "the node is silent" if node.silent else "the hub can't tell the node's state"
        fields["jobs"] = last.jobs and JobCount.unknown("", why)
        fields["checks"] = tuple(_unheard_check(check, why) for check in last.checks)
        # Clients of 0.1.0 refuse a GPU's state that they don't know, so it can't be `silent`.
        fields["gpus"] = tuple(g if g.state is State.UNHEALTHY else replace(g, state=State.PENDING) for g in last.gpus)
    if node.silent:
        fields["reason"] = f"no heartbeat; it was {last.state}{last.reason and ': '}{last.reason}"
    fields["notes"] = () if guest else notes
    return NodeStatus(**fields, labels=node.labels, version=node.version, name_clash=node.name_clash)


def _unheard_check(check: CheckResult, why: str) -> CheckResult:
    if check.outcome is not Outcome.PASS:
        return check
    return replace(check, outcome=Outcome.UNKNOWN, message=f"{why}; this passed when it was last heard")


def _incident_status(incident: Incident, nodes: Mapping[str, NodeRecord]) -> IncidentStatus:
    heard = (name for name in incident.capped if name in nodes and not nodes[name].silent)
    incident = replace(incident, capped=tuple(heard))  # a silent node is not known to be in service
    same = {key: value for key, value in asdict(incident).items() if key in IncidentStatus.__struct_fields__}
    same |= {"capped": hosts.fold(incident.capped), "since": incident.first, "commands": next_commands(incident, nodes)}
    return IncidentStatus(**same, count=len(incident.nodes), hosts=hosts.fold(incident.nodes))


def _is_capped(node: NodeRecord) -> bool:
    return not node.silent and node.verdict.is_capped


def main_cause(node: NodeRecord, now: datetime) -> tuple[str, str]:
    """The one cause that a node which isn't healthy, or is in maintenance, is listed under, and its message."""
    found = _find_cause(node.verdict.node, node, now)
    return found.cause, found.message


def _find_cause(name: str, node: NodeRecord, now: datetime) -> NodeCause:
    verdict, listed = node.verdict, partial(NodeCause, node=name, state=node.state, since=node.since)
    if _is_capped(node):
        return _fault_cause(name, node.state, [fault for fault in verdict.faults if fault.capped], capped=True)
    if node.maintenance and node.in_maintenance(now) and node.state != State.UNHEALTHY:
        # If the maintenance lets jobs in, the state is older than it, and its beginning isn't known.
        return listed(cause="maintenance", message=node.maintenance.reason, since=None if node.usable else node.since)
    if node.silent:
        return listed(cause=SILENT, message="no heartbeat")
    if node.unconfirmed:
        return listed(cause="unconfirmed", message=verdict.reason)
    if verdict.state is State.PENDING and (hold := verdict.closing_hold):
        cause, message = _hold_cause(hold, verdict.jobs)
        return listed(cause=cause, message=message)
    if verdict.state is State.PENDING:
        return listed(cause="starting", message=verdict.reason)
    if verdict.faults:
        return replace(_fault_cause(name, node.state, verdict.faults), remedy=verdict.remedy)
    cause = next((f"{check.name} unknown" for check in verdict.checks if check.outcome is Outcome.UNKNOWN), "")
    return listed(cause=cause, message=verdict.reason, remedy=verdict.remedy)


def _fault_cause(name: str, state: str, faults: Sequence[Fault], *, capped: bool = False) -> NodeCause:
    """Lists a node under its first fault, since the earliest of those with the same cause."""
    first, cause = faults[0], cause_of(faults[0])
    since = min([first.since, *(f.since for f in faults[1:] if f.code == first.code and cause_of(f) == cause)])
    return NodeCause(
        node=name, state=state, cause=cause, message=first.message, remedy=first.remedy, since=since, capped=capped
    )


def _hold_cause(hold: Hold, jobs: JobCount | None) -> tuple[str, str]:
    waiting = f"; waiting, as {jobs.sentence}" if hold.waiting and jobs else ""
    return "testing" if hold.kind is HoldKind.TEST else "repairing", one_line(hold.summary + waiting)


def would_drain_cause(verdict: Verdict) -> tuple[str, str, Remedy]:
    """Why a node would be drained without observe mode: the cause, its message and its remedy."""
    if faults := verdict.observed_faults:
        return cause_of(faults[0]), faults[0].message, faults[0].remedy
    if verdict.maintenance:
        return "maintenance", verdict.maintenance.reason, Remedy.NONE
    if hold := verdict.closing_hold:
        return *_hold_cause(hold, verdict.jobs), Remedy.NONE
    return "starting", f"waiting for {', '.join(verdict.waiting_for[:5]) or 'its checks'}", Remedy.NONE


def _find_would_drain_cause(name: str, node: NodeRecord) -> NodeCause:
    state = str(node.verdict.would_be)
    if faults := node.verdict.observed_faults:
        return _fault_cause(name, state, faults)
    cause, message, _ = would_drain_cause(node.verdict)
    return NodeCause(node=name, state=state, cause=cause, message=message, since=None)


def public_node(node: NodeRecord) -> NodeRecord:
    """The node without operators' notes or configuration values."""
    verdict = node.verdict
    held = node.maintenance or verdict.maintenance or verdict.holds
    if not (verdict.faults or verdict.silences or verdict.reload_error or verdict.repair or held):
        return node  # most of a large fleet
    if verdict.maintenance:  # an agent of 0.1.0 puts the note into its reason
        verdict = replace(verdict, reason=verdict.reason.removesuffix(f": {verdict.maintenance.reason}"))
    maintenance = node.maintenance and replace(node.maintenance, reason="")
    return replace(node, verdict=public_verdict(verdict), maintenance=maintenance)


def public_history(history: History, user: str) -> History:
    """The page of history without operators' notes, configuration values or other users' jobs."""
    shown = (event_for(user, event) for event in history.events if not notes.is_about_a_note(event))
    return replace(history, events=tuple(event for event in shown if event))
