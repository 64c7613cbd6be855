"""Only the right evidence clears a fault."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from nodevet.model import ClearsOn, EventType, Finding, Outcome, Remedy, Severity, Subject
from nodevet.policy.opening import MAX_FAULTS, REPAIRS, severity_of
from nodevet.policy.record import Case, Draft, Past, Record
from nodevet.policy.terms import Plan, Terms

MAX_DOUBLINGS = 5
JITTER = 0.1  # of `every`: a timer that fires this much early still counts


def passes_needed(case: Case, terms: Terms) -> int:
    """A fault that keeps returning has twice the probation each time."""
    doublings = case.returns if case.fault.severity is Severity.CRITICAL and not terms.deep else 0
    return terms.recover_after << min(doublings, MAX_DOUBLINGS)


def witness(case: Case) -> str:
    """The check whose passes clear this fault, or ""."""
    if case.occurrence:
        return "" if case.fault.clears_on in (ClearsOn.VERIFICATION, ClearsOn.OPERATOR) else case.occurrence.cleared_by
    return case.fault.check if case.fault.clears_on is ClearsOn.PASSES else ""


def weigh(draft: Draft, check: str, findings: Sequence[Finding]) -> None:
    """Takes one try of a check as evidence for or against each fault that waits for that check."""
    for case in draft.cases():
        if check == witness(case):
            _count(draft, case, check, findings)
        elif check in case.awaiting:
            _verify(draft, case, check, findings)


def _count(draft: Draft, case: Case, check: str, findings: Sequence[Finding]) -> None:
    fault, terms, clock = case.fault, draft.plan.checks[check], draft.now.clock
    about = _about(fault.subject, findings)
    warning = next((f for f in about if f.code == fault.code and severity_of(f, terms) is Severity.WARNING), None)
    if _objection(about, terms) or (warning and fault.severity is Severity.WARNING):
        draft.put(replace(case, passes=0, next_pass=0.0))
        return
    if not terms.deep and clock < case.next_pass - terms.every * JITTER:
        return
    case = replace(case, passes=case.passes + 1, next_pass=max(clock, case.next_pass) + terms.every)
    draft.put(case)
    if case.passes < passes_needed(case, terms):
        return
    if warning and warning.subject == fault.subject:
        milder = replace(fault, severity=Severity.WARNING, remedy=Remedy.NONE, message=warning.message)
        draft.put(Case(milder, returns=case.returns))
        draft.tell(EventType.CHANGED, milder, milder.message)
    else:
        close(draft, case, f"{check} passed" + (f" {case.passes} times in a row" if case.passes > 1 else ""))


def _about(subject: str, findings: Sequence[Finding]) -> Sequence[Finding]:
    """A check that doesn't name the subject speaks for it only as a whole."""
    if named := [finding for finding in findings if finding.subject == subject]:
        return named
    if Subject.is_gpu(subject) and any(finding.device for finding in findings):  # it lists GPUs, and not this one
        return [Finding(subject, Outcome.SKIP, message=f"it does not see {subject}")]
    return findings


def _objection(findings: Sequence[Finding], terms: Terms) -> Finding | None:
    """What keeps these findings from being a pass."""
    for finding in findings:
        if finding.outcome is Outcome.UNKNOWN or (finding.outcome is Outcome.FAIL and severity_of(finding, terms)):
            return finding
    return findings[0] if all(finding.outcome is Outcome.SKIP for finding in findings) else None


def repaired(draft: Draft, case: Case, how: str) -> None:
    """After a reset, reboot or replacement, the subject's polled checks must pass, and then the deep group."""
    fault, covers = case.fault, draft.record.covers
    polled = [
        name
        for name, terms in draft.plan.checks.items()
        if not terms.deep and (fault.subject in covers.get(name, ()) or (name == fault.check and not case.occurrence))
    ]
    tried = (draft.now.time,) if fault.severity is Severity.CRITICAL else ()
    repairs = (*case.repairs, *tried) if fault.clears_on is not ClearsOn.REPLACEMENT else ()
    fault = replace(fault, clears_on=ClearsOn.VERIFICATION)
    draft.tell(EventType.CHANGED, fault, f"{how}; the checks must now pass")
    awaiting = dict.fromkeys(polled, "")
    proceed(draft, Case(fault, returns=case.returns, repairs=repairs, awaiting=awaiting, occurrence=case.occurrence))


def _verify(draft: Draft, case: Case, check: str, findings: Sequence[Finding]) -> None:
    terms, fault = draft.plan.checks[check], case.fault
    about = _about(fault.subject, findings)
    if terms.deep:  # all of it must pass, but another GPU's failure says nothing against this one
        about = [f for f in findings if f.subject == fault.subject or not Subject.is_gpu(f.subject)] or findings
    objection = _objection(about, terms)
    if objection and (check != fault.check or case.occurrence):
        # Another check holds the fault only if it can't tell, or fails critically: a high load doesn't.
        harmless = objection.outcome is Outcome.SKIP or severity_of(objection, terms) is Severity.WARNING
        objection = None if harmless else objection
    awaiting = {name: said for name, said in case.awaiting.items() if name != check}
    if objection:
        awaiting[check] = f"{objection.outcome}: {objection.message}"
    proceed(draft, replace(case, awaiting=awaiting), "repaired, and the checks passed")


def proceed(draft: Draft, case: Case, how: str = "repaired, and no check is left to pass") -> None:
    """Moves a verification on as far as it can go."""
    plan, own = draft.plan, case.fault.check

    def counts(name: str) -> bool:
        # A check that is only being tried out must not keep a node out.
        return name in plan.checks and (name == own or plan.observes(own) or not plan.observes(name))

    case = replace(case, awaiting={name: said for name, said in case.awaiting.items() if counts(name)})
    if not case.awaiting and not case.deep and case.fault.severity is Severity.CRITICAL:
        deep = {name: "" for name, terms in plan.checks.items() if terms.deep and counts(name)}
        case = replace(case, awaiting=deep, deep=True)
    draft.put(case)
    if not case.awaiting:
        close(draft, case, how)


def checks_due(record: Record, plan: Plan) -> set[str]:
    """The checks that a repaired fault waits for, and that have not run since."""
    waited = [item for case in record.cases.values() for item in case.awaiting.items()]
    return {name for name, said in waited if not said and name in plan.checks}


def reset_wanted(record: Record, plan: Plan) -> bool:
    """Whether somebody may be about to reset a GPU, which an attached agent would block.

    For a mere warning, that is not worth NVML's events unless the kernel's log is there to tell of Xids instead.
    """
    logs = [record.results.get(name) for name, terms in plan.checks.items() if "logs" in terms.groups]
    hears = any(result and result.summary.outcome is Outcome.PASS for result in logs)
    faults = [case.fault for case in record.cases.values() if hears or case.fault.severity is Severity.CRITICAL]
    return any(f.remedy is Remedy.RESET_GPU and f.clears_on is not ClearsOn.VERIFICATION for f in faults)


def rebooted(draft: Draft) -> None:
    for case in draft.cases():
        lasting = case.fault.clears_on in (ClearsOn.REPLACEMENT, ClearsOn.OPERATOR)
        if case.fault.clears_on in (ClearsOn.RESET, ClearsOn.REBOOT, ClearsOn.VERIFICATION):
            repaired(draft, case, "the node rebooted")
        elif case.occurrence and not lasting:
            close(draft, case, "the node rebooted")
        else:
            draft.put(replace(case, passes=0, next_pass=0.0))


def was_reset(draft: Draft, subject: str) -> None:
    """A reset counts for its subject, whichever check sees it."""
    for case in draft.cases():
        if case.fault.subject == subject and case.fault.clears_on is ClearsOn.RESET:
            repaired(draft, case, "the GPU was reset")
    # Some lines ask for a reset without saying of which GPU.
    waiting = [case for case in draft.cases() if case.fault.clears_on is ClearsOn.RESET]
    if all(case.fault.subject == Subject.NODE for case in waiting):
        for case in waiting:
            repaired(draft, case, f"{subject} was reset, and no other GPU asks for that")


def identify(draft: Draft, finding: Finding) -> None:
    """Another device in the slot is a repair, whichever check sees it."""
    if not finding.device:
        if finding.outcome is Outcome.SKIP:
            draft.record.devices.pop(finding.subject, None)
        return
    subject, uuid = finding.subject, finding.device.uuid
    device, known = finding.device, draft.record.devices.get(subject)
    if known and uuid in (known.uuid, ""):  # what was read while it was healthy stays
        device = replace(known, **{name: value for name, value in asdict(device).items() if value not in (None, "")})
    if known or len(draft.record.devices) < MAX_FAULTS:
        draft.record.devices[subject] = device
    for case in draft.cases():
        fault = case.fault
        if fault.subject != subject or not uuid or fault.uuid == uuid:
            continue
        draft.put(case := replace(case, fault=replace(fault, uuid=uuid)))
        worn_out = fault.clears_on is ClearsOn.OPERATOR and case.repairs
        if fault.uuid and (fault.clears_on in (*REPAIRS.values(), ClearsOn.VERIFICATION) or worn_out):
            new = replace(case, fault=replace(case.fault, clears_on=ClearsOn.REPLACEMENT))
            repaired(draft, new, f"{uuid} has replaced {fault.uuid}")


def close(draft: Draft, case: Case, why: str) -> None:
    pasts = draft.record.pasts
    pasts[draft.drop(case)] = Past(draft.now.time, case.returns, case.repairs)
    if len(pasts) > 4 * MAX_FAULTS:
        del pasts[next(iter(pasts))]
    draft.tell(EventType.CLEARED, case.fault, why)
