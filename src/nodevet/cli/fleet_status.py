"""`nodevet fleet status`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import click

from nodevet.api.fleet import SILENT, Cause, FleetStatus, IncidentStatus, NodeStatus
from nodevet.api.hub_client import HubClient
from nodevet.cli import options, output
from nodevet.cli.fleet_output import LONGEST_LINE, job_lines, note_lines, short_hosts
from nodevet.cli.hub_options import with_hub
from nodevet.config.hosts import fold
from nodevet.model import Fault, HoldKind, Outcome, Remedy, State, one_line

IN_DETAIL = 5  # nodes; with more, `--node` gives only the summary
VARIANTS_SHOWN = 3
LONGEST_HOSTS = 1200  # characters in a table, whose cells are cut at 2,000
only_nodes = click.option("--node", "nodes", metavar="HOSTS", multiple=True, help="Only these, such as gpu[001-064].")


@click.command()
@only_nodes
@options.as_json
@with_hub
def status(client: HubClient, nodes: tuple[str, ...], as_json: bool) -> None:
    """Show which nodes are out, capped, or would be out without observe mode, grouped by cause.

    With --node and up to five nodes, it also shows each of them in full.
    """
    answer = client.status(hosts := ",".join(nodes), nodes=as_json)
    if as_json:
        output.json(answer)
        return
    if hosts and sum(answer.counts.values()) <= IN_DETAIL:
        answer = client.status(hosts)
    show_status(answer, _hub_arguments())


def show_status(status: FleetStatus, hub_arguments: Sequence[str] = ()) -> None:
    """Prints the status. `hub_arguments` go into each command that it suggests, so that it reaches the same hub."""
    for node in status.nodes:
        _say([*_describe_node(node), ""])
    observed = {(each.cause, each.hosts) for each in status.would_drain_causes}
    causes = [each for each in status.causes if each.state != "degraded" or (each.cause, each.hosts) not in observed]
    _show_causes(causes)
    if status.would_drain:
        _say([""] * bool(causes) + [f"Would be drained without observe mode: {status.would_drain}"])
        _show_causes(status.would_drain_causes, "would be ")
    lines = [] if status.nodes else note_lines(status.notes, status.notes_left_out)
    lines += [f"In maintenance, {line}" for line in job_lines(status.jobs or ())]
    lines += [f"Being tested: {status.being_tested}"] if status.being_tested else []
    if status.capped:
        lines.append(f"Kept in service with a critical fault, as max_out lets no more nodes go out: {status.capped}")
    for incident in status.incidents:
        lines += _describe_incident(incident, hub_arguments)
    _say([""] * bool(status.causes) + lines + list(_describe_fleet(status)))


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        output.say(line[: len(line) - len(line.lstrip(" "))] + one_line(line, LONGEST_LINE))


def _hub_arguments() -> list[str]:
    """The options with which this command found its hub."""
    given = click.get_current_context().params
    keys = [key for key in ("config", "endpoint", "tls_ca", "token_file") if given.get(key)]
    return [word for key in keys for word in (f"--{key.replace('_', '-')}", str(given[key]))]


def _describe_incident(incident: IncidentStatus, hub_arguments: Sequence[str]) -> Iterator[str]:
    since = output.when(incident.since or incident.opened)
    yield f"Incident {incident.id}, since {since}: {incident.cause} on {incident.hosts}"
    if incident.shared:
        yield f"  They share: {', '.join(incident.shared)}"
    if incident.capped:
        yield f"  Kept in service by max_out: {incident.capped}"
    if incident.agreed_by:
        yield f"  Agreed to by {incident.agreed_by}"
    elif incident.disruptive and not incident.commands:  # from a hub of 0.1.0
        yield f"  No permits until: {shlex.join(['nodevet', 'fleet', 'agree', str(incident.id), *hub_arguments])}"
    for each in incident.commands:
        words = shlex.split(each.command)
        end = words.index("--") if "--" in words else len(words)
        yield f"  {each.purpose}: {shlex.join([*words[:end], *hub_arguments, *words[end:]])}"


def _describe_fleet(status: FleetStatus) -> Iterator[str]:
    for gpu in status.returned_gpus:
        yield f"GPU {gpu.name} is back, in {gpu.node}; it had {gpu.past}. To list all such GPUs: nodevet fleet gpu"
    if status.not_returned:
        yield f"Not back from maintenance: {status.not_returned}"
    for clash in status.name_clashes.values():
        yield f"Name clash: {clash}. The worst verdict is shown"
    if status.reload_failed:
        yield f"Reload failed, so on the last good configuration (see reload_error): {status.reload_failed}"
    if status.history_lost:
        yield f"History was lost: the database was deleted or replaced at {output.when(status.history_lost)}"
    if paused := (brake := status.brake).paused:
        yield f"Paused by {paused.by} since {output.when(paused.since)}{paused.reason and ': '}{paused.reason}"
    if brake.this_hour or brake.permits:
        now, hour = f"{len(brake.permits)} of {brake.at_once} held", f"{brake.this_hour} of {brake.per_hour} this hour"
        holders = fold(permit.node for permit in brake.permits)
        yield f"Permits: {now}{holders and ', by '}{holders}; {hour}"
    if status.trouble:
        yield f"This may be out of date: {status.trouble}"
    capped, size = sum(cause.count for cause in status.causes if cause.capped), sum(status.counts.values())
    marks = {State.DEGRADED.value: f" ({capped} of them capped)"} if capped else {}
    counts = [f"{count} {state}{marks.get(state, '')}" for state, count in status.counts.items() if count]
    yield f"{size} node{'s' * (size != 1)}: {', '.join(counts) or 'give the agents a [fleet] table'}"


def _show_causes(causes: Sequence[Cause], prefix: str = "") -> None:
    rows, long_lists = [], []
    for cause in causes:
        state, hosts = "capped" if cause.capped else prefix + cause.state, cause.hosts
        if len(hosts) > LONGEST_HOSTS:
            long_lists.append(f"{state}, {cause.cause}: {hosts}")
            hosts = "listed below"
        what = f"{hosts}: {one_line(cause.message)}{_remedies(cause.remedies or (cause.remedy,))}{_since(cause)}"
        rows += [(state, str(cause.count), cause.cause, what), *(("", "", "", line) for line in _variants(cause))]
    output.table(("STATE", "NODES", "CAUSE", "WHERE AND WHAT"), rows)
    _say(long_lists)


def _remedies(remedies: Sequence[Remedy]) -> str:
    if len(remedies) > 1:
        return f" (remedies differ: {', '.join(remedies)})"
    return "" if remedies[0] is Remedy.NONE else f" (remedy: {remedies[0]})"


def _since(cause: Cause) -> str:
    if not cause.since:
        return ""
    first, last = output.when(cause.since), output.when(cause.latest or cause.since)
    return f", since {first}" if first == last else f", the first since {first}"


def _variants(cause: Cause) -> Iterator[str]:
    shown = cause.variants[:VARIANTS_SHOWN]
    for each in shown:
        remedy = _remedies([each.remedy]) if cause.remedies else ""
        yield f"- {short_hosts(each.hosts, each.count)}: {each.message or '(no reason given)'}{remedy}"
    if shown and (more := cause.count - sum(each.count for each in shown)):
        yield f"- and {more} more; to see one: nodevet fleet status --node NAME"


def _describe_node(node: NodeStatus) -> Iterator[str]:
    state = "degraded (capped)" if node.is_capped else node.state
    since = "last heard" if node.state == SILENT else "since"
    yield f"{node.node} is {state}, {since} {output.when(node.since)}{node.reason and ': '}{node.reason}"
    if node.would_drain:
        yield f"  Without observe mode it would be {node.would_be}"
    yield from map(_describe_fault, node.faults)
    for check in node.checks if node.state != SILENT else ():
        if check.outcome is Outcome.UNKNOWN:
            yield f"  Check {check.name} is unknown: {check.message}"
    if node.gpus and node.state == SILENT:
        yield f"  GPUs: {len(node.gpus)}, whose state is not known"
    elif node.gpus:
        yield f"  GPUs: {', '.join(f'{n} {state}' for state, n in Counter(gpu.state for gpu in node.gpus).items())}"
    if work := node.maintenance:
        yield f"  In maintenance until {output.when(work.until)} by {work.by}{work.reason and ': '}{work.reason}"
    for hold in node.holds:
        if hold.kind is not HoldKind.MAINTENANCE:
            yield f"  Held for a {hold.kind}{hold.by and ' by '}{hold.by}{hold.reason and ': '}{hold.reason}"
    for each in node.silences:
        yield f"  Silenced until {output.when(each.until)} by {each.by}: {each.what}{each.reason and ': '}{each.reason}"
    for label, text in (("Repair", node.repair), ("Reload failed", node.reload_error)):
        if text:
            yield f"  {label}: {text}"
    for note in node.notes:
        yield f"  Note: {note.text} ({note.by}, {output.when(note.time)})"


def _describe_fault(fault: Fault) -> str:
    marks = [fault.severity, *(mark for mark in ("capped", "shared", "observed", "silenced") if getattr(fault, mark))]
    name = " ".join(filter(None, (fault.check, fault.subject, fault.code)))
    what = f"{fault.message}{_remedies([fault.remedy])}, since {output.when(fault.since)}"
    return f"  Fault {name} ({', '.join(marks)}): {what}{fault.recovery and '; clears on '}{fault.recovery}"
