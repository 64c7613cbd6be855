"""Prints the fleet's status, and the receipt of an operator's command."""

from collections.abc import Iterable, Sequence

from nodevet.api.fleet import Cause, FleetStatus, JobGroup, NoteGroup, Receipt
from nodevet.api.job_groups import sum_job_groups
from nodevet.cli import output
from nodevet.config.hosts import fold
from nodevet.model import Remedy, one_line

LONGEST_LINE = 1_000_000  # a host list that is cut short can't be copied
NOTES_SHOWN = 10  # beside a command's own output


def describe_note(note: NoteGroup, hosts: str) -> str:
    return one_line(f"{hosts}: {note.text} ({note.by}, {output.when(note.time)})", LONGEST_LINE)


def note_lines(notes: Sequence[NoteGroup], left_out: int = 0, limit: int = NOTES_SHOWN) -> list[str]:
    """The first few notes, and how to see the others."""
    lines = [f"Note on {describe_note(note, _short_hosts(note.hosts, note.count))}" for note in notes[:limit]]
    if more := left_out + len(notes) - len(lines):
        lines.append(f"{more} more note{'s' * (more != 1)}; to see a node's: nodevet fleet note HOSTS")
    return lines


def _short_hosts(hosts: str, count: int) -> str:
    return hosts if len(hosts) <= 300 else f"{count} nodes"


def job_lines(groups: Iterable[JobGroup]) -> list[str]:
    return [f"{jobs.sentence}: {hosts}" for jobs, hosts in sum_job_groups(groups)]


def show_receipt(receipt: Receipt, as_json: bool) -> int:
    """Prints what a command did, and returns the exit status."""
    outcomes = {
        "done": receipt.done,
        "nothing to change": receipt.unchanged,
        "no answer yet; they get it when they are next heard": receipt.waiting,
        **{f"failed ({problem})": hosts for problem, hosts in receipt.failed.items()},
        "not back from maintenance": receipt.not_returned,
        "no longer in maintenance": receipt.ended,
    }
    lines = [f"{outcome}: {hosts}" for outcome, hosts in outcomes.items() if hosts]
    lines = [*lines, *job_lines(receipt.jobs)] if receipt.jobs else [receipt.message, *lines]
    output.result(receipt, (one_line(line, LONGEST_LINE) for line in lines if line), as_json)
    return 2 if receipt.failed else 0


def show_status(status: FleetStatus) -> None:
    _show_causes(status.causes)
    if status.would_drain:
        output.say("\n" + one_line(f"Would be drained without observe mode: {status.would_drain}", LONGEST_LINE))
        _show_causes(status.would_drain_causes, "would be ")
    lines = [f"In maintenance, {line}" for line in job_lines(status.jobs or ())]
    lines += [f"Being tested: {status.being_tested}"] if status.being_tested else []
    for each in status.incidents:
        lines.append(f"Incident {each.id}, since {output.when(each.opened)}: {each.cause} on {each.hosts}")
        lines += [f"  They share: {', '.join(each.shared)}"] if each.shared else []
        held = f"No permits until: nodevet fleet agree {each.id}"
        lines += [f"  Agreed to by {each.agreed_by}" if each.agreed_by else f"  {held}"] if each.disruptive else []
    lines += [f"Not back from maintenance: {status.not_returned}"] if status.not_returned else []
    lines += [f"Name clash: {clash}. The worst verdict is shown" for clash in status.name_clashes.values()]
    if status.reload_failed:
        lines.append(f"Reload failed, so on the last good configuration (see reload_error): {status.reload_failed}")
    if status.history_lost:
        lines.append(f"History was lost: the database was deleted or replaced at {output.when(status.history_lost)}")
    if paused := (brake := status.brake).paused:
        lines.append(f"Paused by {paused.by} since {output.when(paused.since)}{paused.reason and ': '}{paused.reason}")
    if brake.this_hour or brake.permits:
        now, hour = f"{len(brake.permits)} of {brake.at_once} held", f"{brake.this_hour} of {brake.per_hour} this hour"
        holders = fold(permit.node for permit in brake.permits)
        lines.append(f"Permits: {now}{holders and ', by '}{holders}; {hour}")
    lines += [f"This may be out of date: {status.trouble}"] if status.trouble else []
    counts, size = [f"{count} {state}" for state, count in status.counts.items() if count], sum(status.counts.values())
    lines.append(f"{size} node{'s' * (size != 1)}: {', '.join(counts) or 'give the agents a [fleet] table'}")
    for line in [""] * bool(status.causes) + lines:
        output.say(line[: len(line) - len(line.lstrip())] + one_line(line, LONGEST_LINE))


def _show_causes(causes: Iterable[Cause], prefix: str = "") -> None:
    rows = []
    for cause in causes:
        remedy = "" if cause.remedy is Remedy.NONE else f" (remedy: {cause.remedy})"
        rows.append((prefix + cause.state, str(cause.count), cause.cause, f"{cause.hosts}: {cause.message}{remedy}"))
    output.table(("STATE", "NODES", "CAUSE", "WHERE AND WHAT"), rows)
