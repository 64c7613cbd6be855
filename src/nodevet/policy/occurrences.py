"""Applies occurrences to the record: things that happened once, such as a line in the kernel's log."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.model import ClearsOn, Culprit, EventType, Finding, Outcome, Remedy
from nodevet.policy import devices, recovery, spells
from nodevet.policy.codes import CodeSeverity, escalate, find_severity
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import is_critical, is_failure, is_problem, lifetime, options_of
from nodevet.policy.opening import MAX_FAULTS, open_fault
from nodevet.policy.plan import Plan
from nodevet.policy.record import Record, StoredFinding, key, key_of

REPEAT = timedelta(seconds=10)  # the same error again within this time, from any check, is not another event


def apply_occurrence(draft: RecordDraft, check: str, finding: Finding) -> None:
    assert finding.occurrence
    occurrence, now = finding.occurrence, draft.now
    age = max(0.0, (now.time - occurrence.time).total_seconds())
    options = options_of(draft.record, check)
    codes = options.codes
    judged = escalate(codes, finding)
    ignored, critical = find_severity(codes, finding) is CodeSeverity.IGNORE, is_critical(finding, options)
    culprit = _culprit_of(draft, finding)
    if culprit and not (ignored or critical):
        spells.add_moment(draft.record, now, check, finding, culprit)
    if finding.outcome is Outcome.PASS:
        _apply_recovery(draft, check, finding)
    elif judged.remedy is Remedy.RESTART_JOB:
        if not ignored:
            _add_event_once(draft, EventType.JOB_ERROR, check, finding, finding.message, culprit)
    elif not is_problem(judged) or 0 < lifetime(judged) <= age or _was_cleared(draft, check, finding, age):
        return
    elif occurrence.maintenance_causes and _in_maintenance(draft.record, check, occurrence.time):
        if critical:  # the node needs no repair for it, but a job that ran then has died of it all the same
            culprit = Culprit.UNKNOWN if _required_duration(draft.plan, check, finding) else Culprit.NODE
            spells.add_moment(draft.record, now, check, finding, culprit)
        _add_event_once(draft, EventType.ACTION, check, finding, f"ignored in maintenance: {finding.message}", culprit)
    else:
        waiting_since = now.clock - age if age < _required_duration(draft.plan, check, finding) else None
        devices.detach_from_unseen_device(draft, check, finding)
        open_fault(draft, check, finding, min(occurrence.time, now.time), waiting_since)


def _culprit_of(draft: RecordDraft, finding: Finding) -> Culprit | None:
    """Whose fault it is if this error ends a job, unless it is the job's own."""
    occurrence = finding.occurrence
    if not occurrence or occurrence.culprit is Culprit.JOB or finding.outcome is Outcome.PASS:
        return None
    causes = (time for name, time in draft.record.noted.items() if name.partition(" ")[0] in occurrence.job_causes)
    return None if any(abs(draft.now.time - time) < REPEAT for time in causes) else occurrence.culprit


def _apply_recovery(draft: RecordDraft, check: str, finding: Finding) -> None:
    logged = draft.record.faults.get(key_of(check, finding))
    if logged and (occurrence := draft.effect_of(logged).finding.occurrence) and occurrence.recovers:
        recovery.close_fault(draft, logged, finding.message or "the log says that it has recovered")
    # A check may also take back its own call for a reset. That is no reset, so no other fault is mended by it.
    polled = draft.record.faults.get(key(check, finding.subject, finding.code))
    if polled and draft.effect_of(polled).fault.clears_on is ClearsOn.RESET:
        recovery.start_verification(draft, polled, finding.message)


def _is_catching_up(record: Record, check: str) -> bool:
    """Whether the check is new or back, and so may be reading old lines."""
    return check not in record.results or record.results[check].summary.outcome is Outcome.UNKNOWN


def _was_cleared(draft: RecordDraft, check: str, finding: Finding, age: float) -> bool:
    """Whether the check has read an old error that was cleared before it read that far."""
    past = draft.record.cleared.get(key_of(check, finding))
    if not (past and past.moment and _is_catching_up(draft.record, check)):
        return False
    return past.moment.boot_id == draft.now.boot_id and draft.now.clock - age < past.moment.clock


def _in_maintenance(record: Record, check: str, time: datetime) -> bool:
    """Whether a line of that time was logged in maintenance. The agent may have been down until after its end."""
    ended = record.maintenance_ended
    return bool(record.maintenance or (ended and time < ended and _is_catching_up(record, check)))


def _required_duration(plan: Plan, check: str, finding: Finding) -> float:
    """Seconds that a failure must last to count. One that can't pass by itself has nothing to wait for."""
    occurrence, options = finding.occurrence, plan.checks.get(check)
    if not (plan.waits and options and occurrence and is_failure(escalate(options.codes, finding))):
        return 0.0
    if occurrence.survives_reboot or not (occurrence.recovers or occurrence.cleared_by):
        return 0.0
    return max(occurrence.fail_for, options.fail_for, options.fail_after - 1 if finding.shared else 0)


def next_due(record: Record, plan: Plan, check: str) -> float | None:
    """When, by the clock, the next of this check's waiting failures has lasted long enough to count."""
    times = (_due_at(plan, check, stored) for stored in record.findings_of(check))
    return min((time for time in times if time is not None), default=None)


def _due_at(plan: Plan, check: str, stored: StoredFinding) -> float | None:
    if stored.waiting_since is None:
        return None
    return stored.waiting_since + _required_duration(plan, check, stored.finding)


def count_lasting_failures(draft: RecordDraft) -> None:
    """Lets each waiting failure count that has lasted long enough."""
    for tracked in draft.faults():
        due = {
            check: replace(stored, waiting_since=None)
            for check, stored in tracked.findings.items()
            if (time := _due_at(draft.plan, check, stored)) is not None and draft.now.clock >= time
        }
        if due:
            draft.put_fault(replace(tracked, findings=tracked.findings | due))


def confirm_reset_requests(draft: RecordDraft) -> None:
    """Turns an old line that asks for a reset into a failure, once anything else says that its subject needs one."""
    for tracked in draft.faults():
        for check, stored in tracked.findings.items():
            occurrence = stored.finding.occurrence
            if occurrence and occurrence.unconfirmed and not tracked.repaired and _needs_reset(draft, tracked.subject):
                finding = replace(stored.finding, occurrence=replace(occurrence, unconfirmed=False))
                tracked = replace(tracked, findings=tracked.findings | {check: replace(stored, finding=finding)})
                draft.put_fault(tracked, f"confirmed: {finding.message}")


def _needs_reset(draft: RecordDraft, subject: str) -> bool:
    own = (draft.effect_of(tracked) for tracked in draft.faults() if tracked.subject == subject)
    return any(
        effect.fault.clears_on is ClearsOn.RESET and is_failure(effect.finding) for effect in own if effect.counts
    )


def _add_event_once(
    draft: RecordDraft, kind: EventType, check: str, finding: Finding, message: str, culprit: Culprit | None = None
) -> None:
    noted, now, name = draft.record.noted, draft.now.time, f"{finding.code} {finding.subject}"
    for old in [old for old, time in noted.items() if abs(now - time) >= REPEAT]:
        del noted[old]
    if name not in noted and len(noted) < MAX_FAULTS:
        noted[name] = now
        about = {"check": check, "subject": finding.subject, "code": finding.code, "remedy": finding.remedy}
        draft.add_event(kind, message, culprit=culprit, **about)
