"""Clears faults, each only on the evidence that it waits for."""

from collections.abc import Sequence

from msgspec.structs import replace

from nodevet.model import AGENT, ClearsOn, Finding, Outcome, Remedy, Scope, Severity, Subject
from nodevet.policy import silenced_codes
from nodevet.policy.codes import as_configured, escalate
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import Effect, is_critical, is_failure, open_faults
from nodevet.policy.opening import MAX_FAULTS
from nodevet.policy.plan import CheckPolicy, Plan
from nodevet.policy.record import ClearedFault, Record, StoredFinding, TrackedFault

ENDS_WITHOUT_REPAIR = (ClearsOn.PASSES, ClearsOn.RECOVERY)
MAX_DOUBLINGS = 5
JITTER = 0.1  # of `every`: a timer that fires this much early still counts


def passes_needed(tracked: TrackedFault, effect: Effect, options: CheckPolicy) -> int:
    """How many passes in a row clear the fault.

    The number doubles each time that it returns, unless it is shared: that says nothing about this node.
    """
    doubles = effect.fault.severity is Severity.CRITICAL and not (options.deep or effect.fault.shared)
    return options.recover_after << min(tracked.returns if doubles else 0, MAX_DOUBLINGS)


def find_clearing_check(record: Record, effect: Effect) -> str | None:
    """The check whose passes clear this fault."""
    if not (occurrence := effect.finding.occurrence):
        return effect.fault.check if effect.fault.clears_on is ClearsOn.PASSES else None
    if effect.fault.clears_on in (ClearsOn.VERIFICATION, ClearsOn.OPERATOR):
        return None
    return record.renamed.get(occurrence.cleared_by, occurrence.cleared_by) or None


def apply_evidence(draft: RecordDraft, check: str, findings: Sequence[Finding], gpus: frozenset[str] | None) -> None:
    """Takes one try of a check as evidence for or against each fault that waits for that check.

    A test that was given only some `gpus` says nothing of any other subject.
    """
    codes = draft.plan.checks[check].codes
    for tracked, effect in draft.effects():
        if gpus is not None and tracked.subject not in gpus:
            continue
        evidence = findings
        if codes:  # a code that the site has lowered still holds its own fault, but no other
            evidence = [(escalate if f.code == tracked.code else as_configured)(codes, f) for f in findings]
        if draft.record.fault_silences:
            evidence = [silenced_codes.as_evidence(draft.record, check, f, tracked) for f in evidence]
        if tracked.polled and check in tracked.findings and tracked.findings[check].retired:
            _review_retired(draft, tracked, check, evidence)
        elif check == find_clearing_check(draft.record, effect):
            _count_pass(draft, tracked, effect, check, evidence)
        elif check in tracked.awaiting:
            _apply_verification(draft, tracked, check, evidence)


def _review_retired(draft: RecordDraft, tracked: TrackedFault, check: str, findings: Sequence[Finding]) -> None:
    """Judges the old fault of a check that was removed and is back. It counts again, unless the first try passes."""
    if _find_problem(findings_about(tracked.subject, findings, deep=draft.plan.checks[check].deep)):
        draft.put_fault(replace(tracked, findings={check: replace(tracked.findings[check], retired=False)}, passes=0))
    else:
        draft.drop_fault(tracked, f"{check} passed")


def _count_pass(
    draft: RecordDraft, tracked: TrackedFault, effect: Effect, check: str, findings: Sequence[Finding]
) -> None:
    options, clock = draft.plan.checks[check], draft.now.clock
    about = findings_about(tracked.subject, findings, deep=options.deep)
    warning = next((f for f in about if f.code == tracked.code and f.outcome is Outcome.WARN), None)
    if _find_problem(about) or (warning and not is_failure(effect.finding)):
        draft.put_fault(replace(tracked, passes=0, next_pass=0.0))
        return
    if not options.deep and clock < tracked.next_pass - options.every * JITTER:
        return
    tracked = replace(tracked, passes=tracked.passes + 1, next_pass=max(clock, tracked.next_pass) + options.every)
    draft.put_fault(tracked)
    if tracked.passes < passes_needed(tracked, effect, options):
        return
    if warning and warning.subject == tracked.subject and tracked.polled:
        milder = StoredFinding(replace(warning, device=None, reset=False), effect.fault.since)
        draft.put_fault(replace(tracked, findings={check: milder}, passes=0, next_pass=0.0, repairs=()))
    else:
        repeats = f" {tracked.passes} times in a row" if tracked.passes > 1 else ""
        close_fault(draft, tracked, f"{check} passed{repeats}")


def findings_about(subject: str, findings: Sequence[Finding], *, deep: bool) -> Sequence[Finding]:
    """The findings that speak for a subject: those that name it, or else all of them.

    A check that lists devices, and not this one, says nothing for it. Nor does a test that passed or skipped others
    of its kind, such as another NUMA node.
    """
    if named := [finding for finding in findings if finding.subject == subject]:
        return named
    kind = f"{subject.partition(':')[0]}:"
    others = deep and any(f.subject.startswith(kind) and f.outcome in (Outcome.PASS, Outcome.SKIP) for f in findings)
    if others or (Subject.abilities(subject).identifiable and any(finding.device for finding in findings)):
        return [Finding(subject, Outcome.SKIP, message=f"it does not see {subject}")]
    return findings


def _find_problem(findings: Sequence[Finding]) -> Finding | None:
    """The finding that keeps these findings from being a pass."""
    for finding in findings:
        if finding.outcome is Outcome.UNKNOWN or is_failure(finding):
            return finding
    return findings[0] if all(finding.outcome is Outcome.SKIP for finding in findings) else None


def count_repair(draft: RecordDraft, tracked: TrackedFault, how: str) -> None:
    """Counts a reset or a reboot against the fault, and begins its verification."""
    tried = (draft.now.time,) if draft.effect_of(tracked).fault.severity is Severity.CRITICAL else ()
    start_verification(draft, replace(tracked, repairs=(*tracked.repairs, *tried)), how)


def require_tests(draft: RecordDraft, finding: Finding, uuid: str = "") -> None:
    """Opens a fault of the agent's own for hardware that is new, and that only waits for its verification.

    It is shared, as nothing is known to be broken: it ends no job, and doesn't count against the node.
    """
    if any(options.deep and not options.observes for options in draft.plan.checks.values()):
        stored = StoredFinding(replace(finding, shared=True), draft.now.time.replace(microsecond=0))
        tracked = TrackedFault(finding.subject, finding.code, {AGENT: stored}, uuid, draft.record.boot_id)
        start_verification(draft, tracked, finding.message)


def is_of_one_device(effect: Effect) -> bool:
    """Whether the fault leaves the rest of the node free to work."""
    return effect.fault.scope is Scope.DEVICE and Subject.is_gpu(effect.fault.subject)


def start_verification(draft: RecordDraft, tracked: TrackedFault, how: str, by: str = AGENT) -> None:
    """Makes the fault wait for the subject's polled checks to pass, and then for the deep group."""
    if not draft.effect_of(tracked).counts:
        draft.drop_fault(tracked, how)
        return
    covers, own = draft.record.covers, tracked.findings if tracked.polled else ()
    quick = [name for name, options in draft.plan.checks.items() if not options.deep]
    awaiting = {name: "" for name in quick if tracked.subject in covers.get(name, ()) or name in own}
    if tracked.by_order and not awaiting:  # an operator may report a subject that no check knows
        awaiting = dict.fromkeys(quick, "")
    tracked = replace(tracked, repaired=True, awaiting=awaiting, deep=False, outlived_repairs=False)
    tracked = replace(tracked, passes=0, next_pass=0.0)
    draft.put_fault(tracked, f"{how}; the checks must now pass", by)
    advance_verification(draft, tracked)


def _apply_verification(draft: RecordDraft, tracked: TrackedFault, check: str, findings: Sequence[Finding]) -> None:
    options = draft.plan.checks[check]
    own = tracked.polled and check in tracked.findings
    about = findings_about(tracked.subject, findings, deep=options.deep)
    problem = _find_problem(about) if own else None
    if options.deep:
        about = _relevant_findings(draft, tracked, findings)
    if own:
        problem = problem if problem and problem.outcome is Outcome.SKIP else _find_problem(about)
    else:  # Another check holds the fault only if it can't tell, or fails critically: a high load doesn't.
        problem = next((f for f in about if f.outcome is Outcome.UNKNOWN or is_critical(f, options)), None)
    awaiting = {name: said for name, said in tracked.awaiting.items() if name != check}
    if problem:
        awaiting[check] = f"{problem.outcome}: {problem.message}"
    how = "the checks passed" if AGENT in tracked.findings else "repaired, and the checks passed"
    advance_verification(draft, replace(tracked, awaiting=awaiting), how)


def _relevant_findings(draft: RecordDraft, tracked: TrackedFault, findings: Sequence[Finding]) -> Sequence[Finding]:
    """The findings of a test that a verification depends on.

    All of a test must pass, but the failure of another device that is handed out separately has a fault of its own.
    """
    subject, devices = tracked.subject, draft.record.devices
    if Subject.abilities(subject).allocatable and subject in devices and all(f.subject != subject for f in findings):
        siblings = (f for f in findings if f.device and Subject.device_kind(f.subject) is Subject.device_kind(subject))
        if any(f.device and f.device.product == devices[subject].product for f in siblings):
            return [Finding(subject, Outcome.UNKNOWN, message=f"it did not test {subject}")]
    whole_node = not is_of_one_device(draft.effect_of(tracked))
    relevant = [f for f in findings if f.subject == subject or not Subject.abilities(f.subject).allocatable]
    doubts = [f for f in findings if whole_node and f.outcome is Outcome.UNKNOWN]
    return [*relevant, *doubts] if relevant else findings


def advance_verification(
    draft: RecordDraft, tracked: TrackedFault, how: str = "repaired, and no check is left to pass"
) -> None:
    """Moves a verification on as far as it can go."""
    plan, effect = draft.plan, draft.effect_of(tracked)

    def counts(name: str) -> bool:
        # A check that is only being tried out must not keep a node out.
        return name in plan.checks and (name in tracked.findings or effect.fault.observed or not plan.observes(name))

    tracked = replace(tracked, awaiting={name: said for name, said in tracked.awaiting.items() if counts(name)})
    if not tracked.awaiting and not tracked.deep:
        # A node that only has a warning is in service, where only the deep check that found it must run again.
        every = tracked.by_order or effect.fault.severity is Severity.CRITICAL
        wanted = [name for name in plan.checks if every or name in tracked.findings]
        deep = {name: "" for name in wanted if plan.checks[name].deep and counts(name)}
        tracked = replace(tracked, awaiting=deep, deep=True)
        if deep:
            draft.add_action(f"{tracked.code} now waits for the tests", code="tests-due", subject=tracked.subject)
    draft.put_fault(tracked)
    if not tracked.awaiting:
        close_fault(draft, tracked, how)


def checks_due(record: Record, plan: Plan) -> set[str]:
    """The checks and tests that a repaired fault waits for, and that have not run since."""
    waited = [item for tracked in record.faults.values() for item in tracked.awaiting.items()]
    return {name for name, said in waited if not said and name in plan.checks}


def reset_wanted(record: Record, plan: Plan) -> bool:
    """Whether somebody may be about to reset a device, which an attached agent would block.

    Detaching loses NVML's events. For a mere warning, or a fault that is capped or silenced, work goes on. The agent
    then detaches only if the kernel's log tells of Xids instead.
    """
    faults = open_faults(record, plan).values()
    waiting = [f for f in faults if f.remedy is Remedy.RESET_GPU and f.clears_on is not ClearsOn.VERIFICATION]
    urgent = any(fault.severity is Severity.CRITICAL and not (fault.capped or fault.silenced) for fault in waiting)
    return urgent or (bool(waiting) and _log_check_passes(record, plan))


def _log_check_passes(record: Record, plan: Plan) -> bool:
    results = (record.results.get(name) for name, options in plan.checks.items() if "logs" in options.groups)
    return any(result and result.summary.outcome is Outcome.PASS for result in results)


def apply_reboot(draft: RecordDraft) -> None:
    for tracked, effect in draft.effects():
        occurrence, clears_on = effect.finding.occurrence, effect.fault.clears_on
        lasting = clears_on in (ClearsOn.REPLACEMENT, ClearsOn.OPERATOR) or (occurrence and occurrence.survives_reboot)
        if clears_on in (ClearsOn.RESET, ClearsOn.REBOOT, ClearsOn.VERIFICATION):
            count_repair(draft, tracked, "the node rebooted")
        elif occurrence and not lasting:
            close_fault(draft, tracked, "the node rebooted")
        else:  # what is measured by the clock begins again
            findings = {check: replace(stored, waiting_since=None) for check, stored in tracked.findings.items()}
            draft.put_fault(replace(tracked, findings=findings, passes=0, next_pass=0.0))


def reset_target(subject: str) -> str:
    """What a message calls the thing to reset. For a subject that is no device, `reset_gpu` means some GPU."""
    kind = Subject.device_kind(subject)
    return kind.name if kind else "GPU"


def apply_reset(draft: RecordDraft, subject: str) -> None:
    """Counts a reset for the faults of its subject, whichever check saw it."""
    name = reset_target(subject)
    waiting = [tracked for tracked, effect in draft.effects() if effect.fault.clears_on is ClearsOn.RESET]
    others = [tracked for tracked in waiting if tracked.subject != subject]
    for tracked in waiting:
        if tracked.subject == subject:
            count_repair(draft, tracked, f"the {name} was reset")
    if all(tracked.subject == Subject.NODE for tracked in others):  # some lines ask for a reset, but name no device
        for tracked in others:
            count_repair(draft, tracked, f"{subject} was reset, and no other {name} asks for that")


def close_fault(draft: RecordDraft, tracked: TrackedFault, why: str) -> None:
    """Clears a fault on evidence."""
    if draft.effect_of(tracked).counts:
        remember_cleared(draft, tracked, ClearedFault(draft.now.time, tracked.returns, tracked.repairs))
    draft.drop_fault(tracked, why)


def remember_cleared(draft: RecordDraft, tracked: TrackedFault, past: ClearedFault) -> None:
    cleared = draft.record.cleared
    cleared.pop(tracked.key, None)
    cleared[tracked.key] = past if tracked.polled else replace(past, moment=draft.now)
    if len(cleared) > 4 * MAX_FAULTS:  # a storm must not push out the count of a fault's repairs
        plain = (name for name, each in cleared.items() if not (each.repairs or each.by_operator))
        del cleared[next(plain, next(iter(cleared)))]
