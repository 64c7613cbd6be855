"""Prints the receipt of an operator's command, and the lines that several fleet commands share."""

from collections.abc import Iterable, Sequence

from nodevet.api.fleet import JobGroup, NoteGroup, Receipt
from nodevet.api.job_groups import sum_job_groups
from nodevet.cli import output
from nodevet.model import one_line
from nodevet.model.text import counted

LONGEST_LINE = 1_000_000  # a host list that is cut short can't be copied
NOTES_SHOWN = 10  # beside a command's own output


def describe_note(note: NoteGroup, hosts: str) -> str:
    return one_line(f"{hosts}: {note.text} ({note.by}, {output.when(note.time)})", LONGEST_LINE)


def note_lines(notes: Sequence[NoteGroup], left_out: int = 0) -> list[str]:
    """The first few notes, and how to see the others."""
    lines = [f"Note on {describe_note(note, short_hosts(note.hosts, note.count))}" for note in notes[:NOTES_SHOWN]]
    if more := left_out + len(notes) - len(lines):
        lines.append(f"{counted(more, 'more note')}; to see a node's: nodevet fleet note HOSTS")
    return lines


def short_hosts(hosts: str, count: int) -> str:
    """A host list, or only its size if the list would fill the terminal."""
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
