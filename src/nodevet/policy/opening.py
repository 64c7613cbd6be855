"""A finding that counts opens a fault, or changes the one that is open."""

from collections.abc import Container
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.model import ClearsOn, EventType, Fault, Finding, Occurrence, Outcome, Remedy, Scope, Severity, Subject
from nodevet.policy.record import Case, Draft, key
from nodevet.policy.terms import Terms, strength

MAX_FAULTS = 256  # for each check and severity
RETURNS_WITHIN = timedelta(hours=6)
REPAIRS_WITHIN = timedelta(days=3)
MAX_REPAIRS = 2
REPAIRS = {Remedy.RESET_GPU: ClearsOn.RESET, Remedy.REBOOT: ClearsOn.REBOOT, Remedy.REPLACE: ClearsOn.REPLACEMENT}


def severity_of(finding: Finding, terms: Terms) -> Severity | None:
    """None if the finding is no complaint about the node."""
    if finding.outcome not in (Outcome.WARN, Outcome.FAIL) or remedy_of(finding, terms) is Remedy.RESTART_JOB:
        return None
    return terms.severity if finding.outcome is Outcome.FAIL else Severity.WARNING


def remedy_of(finding: Finding, terms: Terms) -> Remedy:
    overridden = finding.outcome is Outcome.FAIL and finding.remedy is not Remedy.RESTART_JOB
    return terms.remedy if terms.remedy and overridden else finding.remedy


def scope_of(subject: str, remedy: Remedy) -> Scope:
    return Scope.DEVICE if Subject.is_gpu(subject) and remedy is not Remedy.REBOOT else Scope.NODE


def open_fault(draft: Draft, check: str, finding: Finding, severity: Severity, since: datetime) -> None:
    fault = _fault(draft, check, finding, severity, since)
    name = _name(draft, draft.record.cases, fault)
    if old := draft.record.cases.get(name):
        _change(draft, old, replace(fault, check=old.fault.check), finding.occurrence)
        return
    if sum(case.fault.check == check and case.fault.severity is severity for case in draft.cases()) >= MAX_FAULTS:
        return
    case = Case(fault, occurrence=finding.occurrence)
    if past := draft.record.pasts.pop(_name(draft, draft.record.pasts, fault), None):
        returned = draft.now.time - past.cleared < RETURNS_WITHIN
        case = replace(case, returns=past.returns + 1 if returned else 0, repairs=past.repairs)
    case = _escalated(draft, case)
    draft.put(case)
    draft.tell(EventType.OPENED, case.fault, case.fault.message)


def _name(draft: Draft, known: Container[str], fault: Fault) -> str:
    """An Xid that both the log and NVML report is one fault, which belongs to whichever was first."""
    checks = [fault.check]
    if fault.code.startswith("xid-"):  # an observed check must not take over what another would enforce
        checks += [name for name in draft.plan.checks if draft.plan.observes(name) == draft.plan.observes(fault.check)]
    names = [key(check, fault.subject, fault.code) for check in checks]
    return next((name for name in names if name in known), names[0])


def _clears_on(remedy: Remedy, severity: Severity, occurrence: Occurrence | None) -> ClearsOn:
    if remedy in REPAIRS or not occurrence:
        return REPAIRS.get(remedy, ClearsOn.PASSES)
    if occurrence.recovers:
        return ClearsOn.RECOVERY
    if occurrence.cleared_by:
        return ClearsOn.PASSES
    return ClearsOn.EXPIRY if occurrence.lasts and severity is Severity.WARNING else ClearsOn.REBOOT


def _fault(draft: Draft, check: str, finding: Finding, severity: Severity, since: datetime) -> Fault:
    terms = draft.plan.checks[check]
    shared = finding.shared if terms.shared is None else terms.shared
    remedy = remedy_of(finding, terms)
    if shared and remedy in REPAIRS:  # no repair of this node mends a file server
        remedy = Remedy.INVESTIGATE
    device = draft.record.devices.get(finding.subject)
    return Fault(
        check=check,
        subject=finding.subject,
        code=finding.code,
        severity=severity,
        scope=scope_of(finding.subject, remedy),
        remedy=remedy,
        message=finding.message,
        since=since.replace(microsecond=0),
        clears_on=_clears_on(remedy, severity, finding.occurrence),
        secondary=finding.secondary,
        shared=shared,
        uuid=device.uuid if device else "",
        evidence=finding.evidence,
    )


def _change(draft: Draft, case: Case, new: Fault, occurrence: Occurrence | None) -> None:
    """A fault can get worse here. It gets better only on evidence, which is `recovery`'s business."""
    old = case.fault
    if old.severity is Severity.CRITICAL and new.severity is Severity.WARNING:
        return
    if old.severity is new.severity:  # else `since` is when it began to stop work
        new = replace(new, since=old.since)
    stronger = strength(old.remedy) > strength(new.remedy)
    if old.clears_on is ClearsOn.OPERATOR or (old.clears_on in REPAIRS.values() and stronger):
        new = replace(new, remedy=old.remedy, scope=old.scope, clears_on=old.clears_on)
    if occurrence and old.evidence and (stronger or not new.evidence):  # keep the line that says most
        new = replace(new, message=old.message, evidence=old.evidence)
    case = _escalated(draft, Case(new, returns=case.returns, repairs=case.repairs, occurrence=occurrence))
    draft.put(case)
    new = case.fault
    if (old.severity, old.remedy, old.clears_on) != (new.severity, new.remedy, new.clears_on):
        again = "still there after the repair: " if old.clears_on is ClearsOn.VERIFICATION else ""
        draft.tell(EventType.CHANGED, new, again + new.message, was=old.severity)


def _escalated(draft: Draft, case: Case) -> Case:
    """A fault that resets and reboots don't mend needs a person."""
    repairs = tuple(time for time in case.repairs if draft.now.time - time < REPAIRS_WITHIN)
    fault = case.fault
    futile = len(repairs) >= MAX_REPAIRS and fault.clears_on in (ClearsOn.RESET, ClearsOn.REBOOT)
    if futile and fault.severity is Severity.CRITICAL:
        fault = replace(fault, remedy=Remedy.INVESTIGATE, clears_on=ClearsOn.OPERATOR)
    return replace(case, fault=fault, repairs=repairs)
