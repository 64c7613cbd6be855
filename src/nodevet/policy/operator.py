"""What an operator may do to the record."""

import itertools
from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.model import AGENT, DEVICE_KINDS, OPERATOR, Finding, Hold, HoldKind, Outcome, Remedy, format_utc
from nodevet.policy import lifecycle, recovery
from nodevet.policy.opening import MAX_FAULTS, open_fault
from nodevet.policy.plan import Plan
from nodevet.policy.record import ClearedFault, Now, Record, RecordChange, StoredFinding, TrackedFault, key_of

REPORTED = "reported"  # the code of a report that names none


def resolve_slot(subject: str, record: Record) -> str:
    """Turns a device's index or UUID, as in `gpu:3`, into the subject of its slot."""
    key, colon, name = subject.partition(":")
    kind = DEVICE_KINDS.get(key)
    if not (colon and kind and kind.abilities.identifiable) or kind.slot.fullmatch(name):
        return subject
    for slot, device in record.devices.items():
        if slot.startswith(f"{key}:") and name.lower() in (device.uuid.lower(), str(device.index)):
            return slot
    raise BadInput(f"no {kind.name} is known as {name}; give {kind.slot_help}")


def report(record: Record, plan: Plan, now: Now, finding: Finding, by: str, check: str = OPERATOR) -> RecordChange:
    """Opens a fault that only an operator can clear."""
    draft = lifecycle.start_draft(record, plan, now)
    if finding.remedy is Remedy.RESTART_JOB:
        raise BadInput("restart_job is the remedy for a job's error, which is no fault of the node")
    finding = replace(finding, subject=resolve_slot(finding.subject, record))
    for number in itertools.count(2):  # one person's report must not replace another's
        old = draft.record.faults.get(key_of(check, finding))
        earlier = old and old.findings[check]
        if not earlier or not finding.code.startswith(REPORTED) or earlier.finding.message == finding.message:
            break
        finding = replace(finding, code=f"{REPORTED}-{number}")
    reports = draft.record.findings_of(check)
    if not earlier and sum(each.finding.outcome is finding.outcome for each in reports) >= MAX_FAULTS:
        raise BadInput(f"{MAX_FAULTS} reports of this severity are open, which is the limit; clear some first")
    if earlier and earlier.finding.outcome is Outcome.FAIL and finding.outcome is not Outcome.FAIL:
        message = earlier.finding.message
        raise BadInput(f"a critical report is open with this subject and code ({message}); clear it first")
    stored = StoredFinding(finding, earlier.since if earlier else now.time.replace(microsecond=0))
    device = draft.record.devices.get(finding.subject)
    tracked = TrackedFault(finding.subject, finding.code, {check: stored}, device.uuid if device else "", now.boot_id)
    draft.put_fault(tracked, finding.message, by)
    return draft.finish()


def select_faults(faults: Sequence[TrackedFault], words: tuple[str, ...]) -> list[TrackedFault]:
    """The faults that have all of `words` among their checks, subject and code. Words that match none are an error."""
    chosen = [tracked for tracked in faults if tracked.matches(words)]
    if words and not chosen:
        choices = {name for each in faults for name in (*each.findings, each.subject, each.code)}
        unknown = next((word for word in words if word not in choices), None)
        hint = f"; {suggest(unknown, choices)}" if unknown else ""
        raise BadInput(f"no open fault matches {' '.join(words)}{hint}")
    return chosen


def clear(
    record: Record, plan: Plan, now: Now, words: tuple[str, ...], by: str, reason: str = "", forget: bool = False
) -> RecordChange:
    """Clears each fault that matches `words`, and forgets its past.

    With `forget`, the subject's device is no longer listed either.
    """
    draft = lifecycle.start_draft(record, plan, now)
    for tracked in select_faults(draft.faults(), words):
        draft.drop_fault(tracked, reason or "cleared by an operator", by)
        recovery.remember_cleared(draft, tracked, ClearedFault(now.time, by_operator=True))
        for check, stored in tracked.findings.items():
            if not (result := draft.record.results.get(check)):
                continue
            kept = tuple(streak for streak in result.streaks if streak.subject != tracked.subject)
            if forget or not stored.finding.lost:
                draft.record.results[check] = replace(result, streaks=kept)
            elif kept != result.streaks and not (tracked.passes or draft.record.maintenance):
                # The latest poll still missed it. In one step, so that no scheduler sees a healthy node in between.
                open_fault(draft, check, stored.finding, now.time)
        if forget and OPERATOR not in tracked.findings:  # if the device is still there, its check will say so again
            draft.record.devices.pop(tracked.subject, None)
        if by != AGENT:  # an operator's clear also gives the repair loop a fresh start
            draft.record.attempts = tuple(each for each in draft.record.attempts if each.subject != tracked.subject)
    return draft.finish()


def maintain(
    record: Record, plan: Plan, now: Now, until: datetime, by: str, reason: str = "", admits_jobs: bool = False
) -> RecordChange:
    """Starts maintenance, in which what the work causes is excused. A time in the past ends it.

    The node is pending, unless the maintenance `admits_jobs`; then it is so only afterwards, until it has been checked.
    """
    draft = lifecycle.start_draft(record, plan, now)
    if until > now.time:
        hold = Hold(kind=HoldKind.MAINTENANCE, until=until, by=by, reason=reason, admits_jobs=admits_jobs)
        draft.record.put_hold(hold)
        draft.record.pending = True
        message = f"in maintenance until {format_utc(until)}{reason and ': '}{reason}"
        draft.add_action(message, code="maintenance", by=by)
    elif draft.record.maintenance:
        lifecycle.end_maintenance(draft, by)
    lifecycle.end_pending_if_ready(draft)
    return draft.finish()
