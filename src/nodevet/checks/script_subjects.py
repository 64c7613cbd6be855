"""Remembers which subjects a script called bad, so that leaving one out is not taken for a pass.

Some scripts make up a new name at each run, such as a job's id. Those names never return, and are not waited for.
"""

from nodevet.checks.notes import Notes
from nodevet.checks.script_output import CODES
from nodevet.model import Finding, Outcome, Remedy, Subject

MAX_SUBJECTS = 256
MADE_UP = 2  # after this many replacements in a row, the names count as made up
_REPLACED = "replaced"  # in `Notes.seen`: it went missing just as a new bad subject appeared


def update(notes: Notes, findings: list[Finding], fail_after: int) -> list[str]:
    """Takes in one run. Returns the bad subjects that its list of passes leaves out."""
    named = {finding.subject for finding in findings}
    passing = {finding.subject for finding in findings if finding.outcome is Outcome.PASS}
    bad = [f for f in findings if f.outcome in CODES and f.remedy is not Remedy.RESTART_JOB]
    bad = [finding for finding in bad if finding.subject != Subject.NODE][:MAX_SUBJECTS]
    for subject in list(notes.seen) if Subject.NODE in passing else passing:
        notes.seen.pop(subject, None)
    # A device's name is never made up.
    nameless = [finding.subject for finding in bad if not (finding.device or Subject.is_gpu(finding.subject))]
    _drop_made_up(notes, nameless, named, fail_after)
    for finding in bad:
        notes.seen[finding.subject] = ""
    for subject in notes.missing(named)[: max(len(notes.seen) - MAX_SUBJECTS, 0)]:  # the oldest
        del notes.seen[subject]
    return notes.missing(named) if passing and Subject.NODE not in passing else []


def _drop_made_up(notes: Notes, bad: list[str], named: set[str], fail_after: int) -> None:
    # For each bad subject of the last run: the runs that named it, and the replacements that led to it.
    last: dict[str, list[int]] = notes.data.pop("last_bad", {})
    gone = [subject for subject in last if subject not in named and subject in notes.seen]
    replacements = 0
    if gone and any(subject not in last for subject in bad):
        # One that didn't even last until its failure counted is proof enough.
        replacements = max(MADE_UP if last[subject][0] < fail_after else last[subject][1] + 1 for subject in gone)
        notes.seen.update(dict.fromkeys(gone, _REPLACED))
    for subject, note in list(notes.seen.items()):
        if (note == _REPLACED and replacements >= MADE_UP) or (subject in gone and last[subject][1] >= MADE_UP):
            del notes.seen[subject]
        elif not bad:  # a later row of replacements says nothing about it
            notes.seen[subject] = ""
    for subject in bad:
        runs, led_to_it = last.get(subject, (0, min(replacements, MADE_UP)))
        notes.data.setdefault("last_bad", {})[subject] = [min(runs + 1, fail_after), led_to_it]
