"""What the fleet's commands print for people."""

from nodevet.api.fleet import FleetStatus, Receipt
from nodevet.cli import output
from nodevet.config.hosts import fold
from nodevet.model import Remedy, one_line


def show_receipt(receipt: Receipt, as_json: bool) -> int:
    """Prints what a command did, and returns the exit status."""
    lines = {
        "done": receipt.done,
        "nothing to change": receipt.unchanged,
        "no answer yet; they get it when they are next heard": receipt.waiting,
        **{f"failed ({problem})": hosts for problem, hosts in receipt.failed.items()},
        "not back from maintenance": receipt.not_returned,
    }
    if as_json:
        output.json(receipt)
    else:
        for line in (receipt.message, *(f"{words}: {hosts}" for words, hosts in lines.items() if hosts)):
            if line:
                output.say(one_line(line, 100_000))
    return 2 if receipt.failed else 0


def show_status(status: FleetStatus) -> None:
    rows = [
        (each.state, str(each.count), each.cause, f"{each.hosts}: {each.message}{_remedy(each.remedy)}")
        for each in status.causes
    ]
    output.table(("STATE", "NODES", "CAUSE", "WHERE AND WHAT"), rows)
    lines = []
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
    for line in [""] * bool(rows) + lines:
        output.say(line[: len(line) - len(line.lstrip())] + one_line(line, 2000))


def _remedy(remedy: Remedy) -> str:
    return "" if remedy is Remedy.NONE else f" (remedy: {remedy})"
