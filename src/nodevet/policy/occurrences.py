"""What something that happened once, such as a line in the kernel's log, does to the record."""

from datetime import timedelta

from msgspec.structs import replace

from nodevet.model import ClearsOn, EventType, Finding, Outcome, Remedy, Severity
from nodevet.policy import recovery
from nodevet.policy.opening import MAX_FAULTS, open_fault, severity_of
from nodevet.policy.record import Draft

REPEAT = timedelta(seconds=10)  # the same error again within this time, from any check, is not another event


def take(draft: Draft, check: str, finding: Finding) -> None:
    assert finding.occurrence
    occurrence, severity = finding.occurrence, severity_of(finding, draft.plan.checks[check])
    if finding.outcome is Outcome.PASS:
        for case in draft.cases():
            same = (case.fault.subject, case.fault.code) == (finding.subject, finding.code)
            if same and case.occurrence and case.occurrence.recovers:
                recovery.close(draft, case, finding.message or "the log says that it has recovered")
    elif finding.remedy is Remedy.RESTART_JOB:
        _note(draft, EventType.JOB_ERROR, check, finding, finding.message)
    elif severity and draft.record.maintenance:
        _note(draft, EventType.ACTION, check, finding, f"ignored in maintenance: {finding.message}")
    elif severity:
        severity = Severity.WARNING if occurrence.unconfirmed else severity
        over = occurrence.lasts and (draft.now.time - occurrence.time).total_seconds() >= occurrence.lasts
        if not (over and severity is Severity.WARNING):
            open_fault(draft, check, finding, severity, min(occurrence.time, draft.now.time))


def confirm(draft: Draft) -> None:
    """An old line that asks for a reset is critical once anything else says that this GPU still needs one."""
    sure = [case.fault for case in draft.cases() if not (case.occurrence and case.occurrence.unconfirmed)]
    needy = {f.subject for f in sure if f.clears_on is ClearsOn.RESET and f.severity is Severity.CRITICAL}
    for case in draft.cases():
        fault, terms = case.fault, draft.plan.checks.get(case.fault.check)
        if case.occurrence and case.occurrence.unconfirmed and fault.subject in needy and terms:
            fault = replace(fault, severity=terms.severity)
            draft.put(replace(case, fault=fault, occurrence=replace(case.occurrence, unconfirmed=False)))
            draft.tell(EventType.CHANGED, fault, f"confirmed: {fault.message}", was=case.fault.severity)


def _note(draft: Draft, kind: EventType, check: str, finding: Finding, message: str) -> None:
    noted, now, name = draft.record.noted, draft.now.time, f"{finding.code} {finding.subject}"
    for old in [old for old, time in noted.items() if abs(now - time) >= REPEAT]:
        del noted[old]
    if name not in noted and len(noted) < MAX_FAULTS:
        noted[name] = now
        draft.note(kind, message, check=check, subject=finding.subject, code=finding.code, remedy=finding.remedy)
