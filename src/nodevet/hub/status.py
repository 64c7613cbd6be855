"""The fleet as people and programs see it.

A guest sees less. That is a user of the hub's host, who has no credentials and is no operator.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from msgspec.structs import asdict, replace

from nodevet.api.fleet import SILENT, STATES, Cause, FleetStatus, History, IncidentStatus, NodeStatus
from nodevet.api.privacy import event_for, public_verdict
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.hub import brake, incidents, job_counts
from nodevet.hub.records import INCIDENTS, NODES, Incident, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import HubStore, Transaction, View
from nodevet.model import Hold, HoldKind, JobCount, Outcome, Remedy, State, Verdict, one_line

LOSS_SHOWN_FOR = timedelta(days=7)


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
    now, lost = store.now(), store.history_lost
    chosen = view[NODES] if names is None else {name: view[NODES][name] for name in names}
    braking = brake.brake_status(view, now, options)
    if guest:
        chosen = {name: public_node(node) for name, node in chosen.items()}
        braking = replace(braking, paused=braking.paused and replace(braking.paused, reason=""))
    observed = {name: node.verdict for name, node in chosen.items() if node.would_drain}
    return FleetStatus(
        time=now,
        counts=count_states(chosen.values()),
        causes=_causes(chosen, now),
        incidents=tuple(map(_incident_status, sorted(view[INCIDENTS].values(), key=lambda each: each.id))),
        brake=braking,
        not_returned=hosts.fold(name for name, node in chosen.items() if node.maintenance and node.not_returned(now)),
        trouble=store.trouble,
        name_clashes={name: node.name_clash for name, node in chosen.items() if node.name_clash},
        reload_failed=hosts.fold(name for name, node in chosen.items() if node.verdict.reload_error),
        history_lost=lost if lost and now - lost < LOSS_SHOWN_FOR else None,
        being_tested=hosts.fold(name for name, node in chosen.items() if node.verdict.holds and node.being_tested),
        would_drain=hosts.fold(observed),
        would_drain_causes=_would_drain_causes(observed),
        jobs=job_counts.group_job_counts(view, (n for n, node in chosen.items() if node.maintenance), now, guest=guest),
    )


def count_states(nodes: Iterable[NodeRecord]) -> dict[str, int]:
    return dict.fromkeys(STATES, 0) | Counter(node.state for node in nodes)


def node_status(node: NodeRecord, *, guest: bool = False) -> NodeStatus:
    node = public_node(node) if guest else node
    fields = asdict(node.verdict)
    fields |= {"state": node.state, "since": node.since, "maintenance": node.maintenance}
    if node.silent:
        last = node.verdict
        fields["jobs"] = last.jobs and JobCount.unknown("", "the node is silent")
        fields["reason"] = f"no heartbeat; it was {last.state}{last.reason and ': '}{last.reason}"
    return NodeStatus(**fields, labels=node.labels, version=node.version, name_clash=node.name_clash)


def _incident_status(incident: Incident) -> IncidentStatus:
    same = {key: value for key, value in asdict(incident).items() if key in IncidentStatus.__struct_fields__}
    return IncidentStatus(**same, count=len(incident.nodes), hosts=hosts.fold(incident.nodes))


def main_cause(node: NodeRecord, now: datetime) -> tuple[str, str]:
    """The one cause that a node which isn't healthy, or is in maintenance, is listed under, and its message."""
    verdict = node.verdict
    if node.maintenance and node.in_maintenance(now) and node.state != State.UNHEALTHY:
        return "maintenance", node.maintenance.reason
    if node.silent:
        return SILENT, "no heartbeat"
    if verdict.state is State.PENDING and (hold := verdict.closing_hold):
        return _hold_cause(hold, verdict.jobs)
    if verdict.state is State.PENDING:
        return "unconfirmed" if node.unconfirmed else "starting", verdict.reason
    if verdict.faults:
        return cause_of(verdict.faults[0]), verdict.faults[0].message
    return next((f"{c.name} unknown" for c in verdict.checks if c.outcome is Outcome.UNKNOWN), ""), verdict.reason


def _hold_cause(hold: Hold, jobs: JobCount | None) -> tuple[str, str]:
    waiting = f"; waiting, as {jobs.sentence}" if hold.waiting and jobs else ""
    return "testing" if hold.kind is HoldKind.TEST else "repairing", one_line(hold.summary + waiting)


def _causes(nodes: Mapping[str, NodeRecord], now: datetime) -> tuple[Cause, ...]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, node in nodes.items():
        if node.state != State.HEALTHY or node.in_maintenance(now):
            groups.setdefault((node.state, main_cause(node, now)[0]), []).append(name)
    causes = []
    for (state, cause), names in groups.items():
        first = nodes[min(names)]
        message, remedy = main_cause(first, now)[1], Remedy.NONE if first.silent else first.verdict.remedy
        causes.append(
            Cause(state=state, cause=cause, message=message, remedy=remedy, count=len(names), hosts=hosts.fold(names))
        )
    return _worst_first(causes)


def would_drain_cause(verdict: Verdict) -> tuple[str, str, Remedy]:
    """Why a node would be drained without observe mode: the cause, its message and its remedy."""
    if faults := verdict.observed_faults:
        return cause_of(faults[0]), faults[0].message, faults[0].remedy
    if verdict.maintenance:
        return "maintenance", verdict.maintenance.reason, Remedy.NONE
    if hold := verdict.closing_hold:
        return *_hold_cause(hold, verdict.jobs), Remedy.NONE
    return "starting", f"waiting for {', '.join(verdict.waiting_for[:5]) or 'its checks'}", Remedy.NONE


def _would_drain_causes(verdicts: Mapping[str, Verdict]) -> tuple[Cause, ...]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, verdict in verdicts.items():
        groups.setdefault((str(verdict.would_be), would_drain_cause(verdict)[0]), []).append(name)
    causes = []
    for (state, cause), names in groups.items():
        _, message, remedy = would_drain_cause(verdicts[min(names)])
        causes.append(
            Cause(state=state, cause=cause, message=message, remedy=remedy, count=len(names), hosts=hosts.fold(names))
        )
    return _worst_first(causes)


def _worst_first(causes: Iterable[Cause]) -> tuple[Cause, ...]:
    return tuple(sorted(causes, key=lambda each: (-STATES.index(each.state), -each.count, each.cause)))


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
    shown = (event_for(user, event) for event in history.events)
    return replace(history, events=tuple(event for event in shown if event))
