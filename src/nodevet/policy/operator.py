"""What an operator may do to the record."""

import itertools
from datetime import datetime

from msgspec.structs import replace

from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.model import (
    AGENT,
    OPERATOR,
    ClearsOn,
    EventType,
    Fault,
    Finding,
    Maintenance,
    Outcome,
    Remedy,
    Severity,
    Silence,
    Subject,
    stamp,
)
from nodevet.policy import lifecycle
from nodevet.policy.opening import MAX_FAULTS, scope_of
from nodevet.policy.record import Case, Change, Now, Record, key
from nodevet.policy.terms import Plan

REPORTED = "reported"  # the code of a report that names none


def _resolved(subject: str, record: Record) -> str:
    """`gpu:3` and `gpu:GPU-uuid`, as the slot that they stand for."""
    if not subject.startswith("gpu:") or Subject.is_gpu(subject):
        return subject
    for slot, device in record.devices.items():
        if subject[4:].lower() in (device.uuid.lower(), str(device.index)):
            return slot
    raise BadInput(f"no GPU is known as {subject[4:]}; give its PCI address, as in gpu:0000:3b:00")


def report(record: Record, plan: Plan, now: Now, finding: Finding, by: str, check: str = OPERATOR) -> Change:
    """Opens a fault that only an operator can clear."""
    draft = lifecycle.begin(record, plan, now)
    if finding.remedy is Remedy.RESTART_JOB:
        raise BadInput("restart_job is the remedy for a job's error, which is no fault of the node")
    finding = replace(finding, subject=_resolved(finding.subject, record))
    for number in itertools.count(2):  # one person's report must not replace another's
        old = draft.record.cases.get(key(check, finding.subject, finding.code))
        if not old or not finding.code.startswith(REPORTED) or old.fault.message == finding.message:
            break
        finding = replace(finding, code=f"{REPORTED}-{number}")
    if not old and sum(case.fault.check == check for case in draft.cases()) >= MAX_FAULTS:
        raise BadInput(f"{MAX_FAULTS} reports are open, which is the limit; clear some first")
    fault = Fault(
        check=check,
        subject=finding.subject,
        code=finding.code,
        severity=Severity.CRITICAL if finding.outcome is Outcome.FAIL else Severity.WARNING,
        scope=scope_of(finding.subject, finding.remedy),
        remedy=finding.remedy,
        message=finding.message,
        since=old.fault.since if old else now.time.replace(microsecond=0),
        clears_on=ClearsOn.OPERATOR,
        shared=finding.shared,
    )
    if old and old.fault.severity is Severity.CRITICAL and fault.severity is Severity.WARNING:
        raise BadInput(f"a critical report is open with this subject and code ({old.fault.message}); clear it first")
    draft.put(Case(fault))
    was = old.fault.severity if old else None
    draft.tell(EventType.CHANGED if old else EventType.OPENED, fault, fault.message, by, was)
    return draft.change()


def clear(record: Record, plan: Plan, now: Now, words: tuple[str, ...], by: str, reason: str = "") -> Change:
    """Clears each fault that has all of `words` among its check, subject and code, and forgets its past."""
    draft = lifecycle.begin(record, plan, now)
    names = [(case, {case.fault.check, case.fault.subject, case.fault.code}) for case in draft.cases()]
    chosen = [case for case, known in names if known.issuperset(words)]
    if words and not chosen:
        choices = {name for _, known in names for name in known}
        stranger = next((word for word in words if word not in choices), None)
        hint = f"; {suggest(stranger, choices)}" if stranger else ""
        raise BadInput(f"no open fault matches {' '.join(words)}{hint}")
    for case in chosen:
        fault = case.fault
        draft.drop(case)
        if result := draft.record.results.get(fault.check):
            kept = tuple(suspicion for suspicion in result.suspicions if suspicion.subject != fault.subject)
            draft.record.results[fault.check] = replace(result, suspicions=kept)
        if fault.check != OPERATOR:  # if the device is still there, its check will say so again
            draft.record.devices.pop(fault.subject, None)
        if by != AGENT:  # an operator's clear also gives the repair loop a fresh start
            draft.record.attempts = tuple(each for each in draft.record.attempts if each.subject != fault.subject)
        draft.tell(EventType.CLEARED, fault, reason or "cleared by an operator", by)
    return draft.change()


def silence(record: Record, plan: Plan, now: Now, check: str, until: datetime, by: str, reason: str = "") -> Change:
    """Until then the check's faults are kept and shown, but stop no work. A time that has come ends a silence."""
    draft = lifecycle.begin(record, plan, now)
    known = {*plan.checks, *record.silences, *(case.fault.check for case in draft.cases())}
    if check not in known:
        raise BadInput(f"no check is named {check!r}; {suggest(check, known)}")
    why = f": {reason}" if reason else ""
    if until > now.time:
        draft.record.silences[check] = Silence(check, until, by, reason)
        message = f"silenced {check} until {stamp(until)}{why}"
        draft.note(EventType.ACTION, message, check=check, code="silence", by=by)
    elif draft.record.silences.pop(check, None):
        draft.note(EventType.ACTION, f"ended the silence of {check}{why}", check=check, code="unsilence", by=by)
    lifecycle.settle(draft)
    return draft.change()


def maintain(record: Record, plan: Plan, now: Now, until: datetime, by: str, reason: str = "") -> Change:
    """Until then the node is pending, and no check opens a fault. A time that has come ends it."""
    draft = lifecycle.begin(record, plan, now)
    if until > now.time:
        draft.record.maintenance, draft.record.pending = Maintenance(until, by, reason), True
        message = f"in maintenance until {stamp(until)}{reason and ': '}{reason}"
        draft.note(EventType.ACTION, message, code="maintenance", by=by)
    elif draft.record.maintenance:
        lifecycle.end_maintenance(draft, by)
    lifecycle.settle(draft)
    return draft.change()
