"""Prints tables on a terminal, plain lines in a pipe, and JSON on request. Text is never read as markup."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

from nodevet.config import Duration
from nodevet.model import Event, Fault, Hold, HoldKind, JobCount, Remedy, State, Verdict, one_line
from nodevet.model.verdicts import KEPT_IN

if TYPE_CHECKING:
    from nodevet.api.client import Change

_COLOURS = {
    **dict.fromkeys(["healthy", "pass", "cleared", "ok"], "green"),
    **dict.fromkeys(["degraded", "warn", "warning", "unknown", "changed"], "yellow"),
    **dict.fromkeys(["unhealthy", "fail", "critical", "opened", "problem"], "bold red"),
    "pending": "cyan",
    "silent": "bold magenta",
    "skip": "dim",
}


def say(line: str = "") -> None:
    sys.stdout.buffer.write(f"{line}\n".encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()


def json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.flush()


def result(value: Any, lines: Iterable[str], as_json: bool) -> None:
    """Prints a value as JSON, or else the lines that say the same to a person."""
    if as_json:
        json(value)
    else:
        for line in lines:
            say(line)


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    rows = [[one_line(cell, 2000) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    elif rows:
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        *short, last = heads or [""] * len(rows[0])
        console = Console(highlight=False)
        widest = max(28, console.width // 3)
        columns = *(Column(head, no_wrap=True, max_width=widest) for head in short), Column(last, overflow="fold")
        grid = Table(*columns, box=None, pad_edge=False, header_style="bold dim", show_header=bool(heads))
        for row in rows:
            grid.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
        console.print(grid)


@contextlib.contextmanager
def progress(names: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """On a terminal, shows which checks are still running. Yields the function that ticks one off."""
    if not sys.stderr.isatty():
        yield lambda name: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    left = list(names)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("running checks")

        def finished(name: str) -> None:
            left.remove(name)
            done = len(names) - len(left)
            bar.update(task, description=f"{done} of {len(names)} done; waiting for {', '.join(left[:4])}")

        yield finished


def when(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def headline(verdict: Verdict) -> str:
    may = "work may start" if verdict.state in (State.HEALTHY, State.DEGRADED) else "work may not start"
    why = "capped" if any(fault.capped for fault in verdict.faults) else "observe mode"
    observing = f" ({why}: it would be {verdict.would_be})" if verdict.would_be else ""
    return f"{verdict.node} is {verdict.state}: {may}{observing}"


def verdict(verdict: Verdict, as_json: bool, *, stored: bool = True) -> None:
    """Prints a verdict. The checks come first, so that the answer is what stays on the screen."""
    if as_json:
        json(verdict)
        return
    rows = [(c.name, c.outcome, f"{c.duration_ms:.0f} ms", c.message) for c in verdict.checks]
    table(("CHECK", "OUTCOME", "TOOK", "MESSAGE"), rows)
    if verdict.gpus:
        say()
        gpus = [("-" if g.index is None else str(g.index), g.subject, g.state, g.uuid) for g in verdict.gpus]
        table(("GPU", "SUBJECT", "STATE", "UUID"), gpus)
    for fault in verdict.faults:
        say()
        table((), _fault_rows(fault, stored))
    for silence in verdict.silences:
        why = silence.reason and f": {silence.reason}"
        say(f"\n{silence.what} is silenced until {when(silence.until)} by {silence.by}{why}")
    if verdict.checks or verdict.faults:
        say()
    if verdict.repair:
        say(f"Repair: {verdict.repair}")
    if verdict.reload_error:
        say(f"The agent does not run on the configuration in its files: {verdict.reload_error}")
    if maintenance := verdict.maintenance:
        say(f"in maintenance until {when(maintenance.until)}{maintenance.reason and ': '}{maintenance.reason}")
    elif verdict.state is State.PENDING and (verdict.starting or not verdict.closing_hold):
        say(verdict.reason)
    for hold in verdict.holds:
        if hold.kind is not HoldKind.MAINTENANCE:
            say(_describe_hold(hold))
    if stored and (verdict.maintenance or (verdict.jobs and any(hold.waiting for hold in verdict.holds))):
        say((verdict.jobs or JobCount.unsupported("agent")).sentence)
    if verdict.is_capped:
        say(f"Kept in service: {one_line(verdict.reason.rpartition(KEPT_IN)[2])}")
    if verdict.would_drain:
        say(f"Without observe mode, this node would be drained: {_would_drain_reason(verdict)}")
    _highlight(headline(verdict), verdict.state)


def _describe_hold(hold: Hold) -> str:
    notes = [
        hold.summary + (f" of {', '.join(hold.subjects)}" if hold.subjects else "") + (hold.by and f" by {hold.by}"),
        "which waits for the jobs to end" if hold.waiting else "",
        "and gives way to any job" if hold.admits_jobs else "",
    ]
    return ", ".join(filter(None, notes)) + (hold.reason and f": {hold.reason}")


def _would_drain_reason(verdict: Verdict) -> str:
    if faults := verdict.observed_faults:
        return f"{faults[0].check}: {faults[0].message}" + (f" (and {len(faults) - 1} more)" if faults[1:] else "")
    if verdict.maintenance:
        return "it is in maintenance"
    return f"it is starting, and waits for {', '.join(verdict.waiting_for) or 'its checks'}"


def _fault_rows(fault: Fault, stored: bool) -> list[tuple[str, str]]:
    marks = [mark for mark in ("shared", "observed", "silenced", "capped") if getattr(fault, mark)]
    age = Duration(max(0, int((datetime.now(UTC) - fault.since).total_seconds())))
    facts = [
        (fault.severity.value, fault.message),
        ("fault", " ".join([fault.check, fault.subject, fault.code, *(f"({mark})" for mark in marks)])),
    ]
    if fault.remedy is not Remedy.NONE:
        facts.append(("remedy", fault.remedy))
    if stored:
        facts += [("since", f"{when(fault.since)} ({age} ago)"), ("clears on", fault.recovery)]
    return facts


def _highlight(line: str, word: str) -> None:
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(highlight=False).print(Text(line, _COLOURS.get(word, "")), soft_wrap=True)
    else:
        say(line)


def verdict_line(verdict: Verdict) -> None:
    reason = f"; {one_line(verdict.reason)}" if verdict.reason else ""
    jobs = f"; {verdict.jobs.sentence}" if verdict.jobs else ""
    _highlight(f"{when(datetime.now(UTC))}  {headline(verdict)}{reason}{jobs}", verdict.state)


def event_row(event: Event) -> tuple[str, ...]:
    about = " ".join(filter(None, (event.check, event.subject, event.code)))
    has_remedy = event.remedy is not Remedy.NONE and event.type not in ("cleared", "retired")
    notes = [
        event.severity if event.type in ("opened", "changed") else "",
        f"remedy {event.remedy}" if has_remedy else "",
        "observed" if event.observed else "",
        "capped" if event.capped else "",
        f"by {event.by}" if event.by != "agent" else "",
    ]
    remarks = ", ".join(filter(None, notes))
    return when(event.time), event.type, (about and f"{about}: ") + event.message + (remarks and f" ({remarks})")


def change(change: "Change", as_json: bool) -> None:
    """Prints what an operator's command did, and where that leaves the node."""
    if as_json:
        json(change)
        return
    for event in change.events:
        say(" ".join(event_row(event)[1:]))
    if change.verdict.jobs:
        say(change.verdict.jobs.sentence)
    _highlight(headline(change.verdict), change.verdict.state)
