"""Remembers which subjects a script called bad, so that leaving one out is not taken for a pass.

Some scripts make up a new name at each run, such as a job's id. Those names never return, so they must be forgotten.
The sign of such a script is a row of *replacements*: a bad subject goes missing just as a new bad subject appears.

`Notes.seen` holds the subjects that are waited for. `Notes.data["last_bad"]` holds a `_History` for each bad subject of
the last run.
"""

from typing import NamedTuple

from nodevet.checks.notes import Notes
from nodevet.checks.script_output import CODES
from nodevet.model import Finding, Outcome, Remedy, Subject

MAX_SUBJECTS = 256
MADE_UP = 2  # after this many replacements in a row, the names count as made up
_REPLACED = "replaced"  # marks a subject in `Notes.seen` that went missing in the current row of replacements


class _History(NamedTuple):
    runs: int  # that have named the subject, up to `fail_after`
    replacements: int  # in the row that led to it, up to `MADE_UP`


def track(notes: Notes, findings: list[Finding], fail_after: int) -> list[str]:
    """Takes in one run. If that lists passes, returns the bad subjects that it leaves out."""
    named = {finding.subject for finding in findings}
    passing = {finding.subject for finding in findings if finding.outcome is Outcome.PASS}
    bad = [finding for finding in findings if _opens_fault(finding) and finding.subject != Subject.NODE][:MAX_SUBJECTS]
    for subject in list(notes.seen) if Subject.NODE in passing else passing:
        notes.seen.pop(subject, None)
    not_devices = [
        finding.subject for finding in bad if not (finding.device or Subject.abilities(finding.subject).identifiable)
    ]
    _forget_made_up(notes, not_devices, named, fail_after)  # a device's name is never made up
    for finding in bad:
        notes.seen[finding.subject] = ""
    for subject in notes.missing(named)[: max(len(notes.seen) - MAX_SUBJECTS, 0)]:  # the oldest
        del notes.seen[subject]
    return notes.missing(named) if passing and Subject.NODE not in passing else []


def _opens_fault(finding: Finding) -> bool:
    return finding.outcome in CODES and finding.remedy is not Remedy.RESTART_JOB


def _forget_made_up(notes: Notes, bad: list[str], named: set[str], fail_after: int) -> None:
    last = {subject: _History(*stored) for subject, stored in notes.data.pop("last_bad", {}).items()}
    gone = {subject: history for subject, history in last.items() if subject not in named and subject in notes.seen}
    replacements = 0
    if gone and any(subject not in last for subject in bad):
        # A name that didn't even last until its failure counted is proof enough.
        replacements = max(MADE_UP if each.runs < fail_after else each.replacements + 1 for each in gone.values())
        notes.seen.update(dict.fromkeys(gone, _REPLACED))

    made_up = {subject for subject, history in gone.items() if history.replacements >= MADE_UP}
    if replacements >= MADE_UP:
        made_up |= {subject for subject, mark in notes.seen.items() if mark == _REPLACED}
    for subject in made_up:
        del notes.seen[subject]
    if not bad:  # the row has ended, and a later one says nothing about these
        notes.seen.update(dict.fromkeys(notes.seen, ""))

    for subject in bad:
        history = last.get(subject, _History(0, min(replacements, MADE_UP)))
        notes.data.setdefault("last_bad", {})[subject] = [min(history.runs + 1, fail_after), history.replacements]
