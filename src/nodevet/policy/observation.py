"""Applies one try of a check to the record."""

from collections.abc import Container, Sequence

from msgspec import Struct
from msgspec.structs import replace

from nodevet.model import CheckResult, EventType, Finding, Outcome, Remedy, Subject, one_line
from nodevet.policy import devices, lifecycle, occurrences, parts, recovery, silenced_codes, suspicion
from nodevet.policy.codes import as_configured, escalate
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import is_critical, is_problem
from nodevet.policy.opening import MAX_FAULTS, open_fault
from nodevet.policy.plan import CheckPolicy, Plan
from nodevet.policy.record import FailureStreak, LatestResult, Now, Record, RecordChange, key

_RANK = {outcome: rank for rank, outcome in enumerate(Outcome)}


class CheckReport(Struct, frozen=True):
    """The findings of one try of a check."""

    check: str
    findings: Sequence[Finding]  # never empty
    duration: float = 0.0
    gpus: frozenset[str] | None = None  # of a test that was to load only these


def observe(record: Record, plan: Plan, now: Now, report: CheckReport) -> RecordChange:
    draft = lifecycle.start_draft(record, plan, now)
    if report.check not in plan.checks:
        return draft.finish()
    polled = [finding for finding in report.findings if not finding.occurrence] or [Finding(Subject.NODE, Outcome.PASS)]
    replacements = parts.track_parts(draft, report.check, polled)
    _store_covered_subjects(draft, report.check, polled)
    for finding in report.findings:
        devices.identify_device(draft, report.check, finding)
        if finding.reset:
            recovery.apply_reset(draft, finding.subject)
        if finding.occurrence and not suspicion.is_under_test(draft.record, finding):
            occurrences.apply_occurrence(draft, report.check, finding)
    parts.apply_replacements(draft, report.check, replacements)
    # Maintenance pauses the quick checks, which all report again at its end. A deep check is run on purpose.
    if not draft.record.maintenance or plan.checks[report.check].deep:
        _apply_poll(draft, replace(report, findings=polled))
    if plan.checks[report.check].deep and report.gpus is None:
        others = {name: time for name, time in draft.record.last_tested.items() if name in plan.checks}
        draft.record.last_tested = others | {report.check: now.time}
    suspicion.apply_test(draft, report.check, polled, report.gpus)
    suspicion.shorten_untestable(draft)
    occurrences.confirm_reset_requests(draft)
    lifecycle.end_pending_if_ready(draft)
    return draft.finish()


def observe_occurrences(record: Record, plan: Plan, now: Now, check: str, findings: Sequence[Finding]) -> RecordChange:
    """Applies occurrences that came between two tries. They are no try, so they clear nothing."""
    draft = lifecycle.start_draft(record, plan, now)
    for finding in findings if check in plan.checks else ():
        occurrences.apply_occurrence(draft, check, finding)
    occurrences.confirm_reset_requests(draft)
    lifecycle.end_pending_if_ready(draft)
    return draft.finish()


def _store_covered_subjects(draft: RecordDraft, check: str, findings: Sequence[Finding]) -> None:
    subjects = {finding.subject for finding in findings if finding.outcome is not Outcome.SKIP}
    if any(f.subject == Subject.NODE and f.outcome in (Outcome.UNKNOWN, Outcome.FAIL) for f in findings):
        subjects.update(draft.record.covers.get(check, ())[:MAX_FAULTS])  # it didn't get as far as them
    draft.record.covers[check] = tuple(sorted(subjects))


def _apply_poll(draft: RecordDraft, report: CheckReport) -> None:
    check, options, findings = report.check, draft.plan.checks[report.check], report.findings
    before = draft.record.results.get(check) or LatestResult(CheckResult(check, Outcome.SKIP))
    recovery.apply_evidence(draft, check, findings, report.gpus)

    judged = {finding.subject for finding in findings if finding.outcome not in (Outcome.UNKNOWN, Outcome.SKIP)}
    streaks: dict[tuple[str, Outcome], FailureStreak] = {}
    for finding in (finding for finding in findings if is_problem(escalate(options.codes, finding))):
        # A silenced code must not serve `fail_after` and `fail_for` for the subject's next failure.
        counts = is_critical(finding, options) and not silenced_codes.is_code_silenced(draft.record, check, finding)
        weighed = replace(finding, outcome=Outcome.FAIL if counts else Outcome.WARN)
        streak = streaks[finding.subject, weighed.outcome] = _extend_streak(draft, options, before, weighed, judged)
        lasted = draft.now.clock - streak.clock >= options.fail_for
        if streak.tries >= options.fail_after and lasted and not streak.excused:
            open_fault(draft, check, finding, streak.since)

    job_errors = {key(check, f.subject, f.code): f for f in findings if _is_job_error(f, options)}
    for name, finding in job_errors.items():
        if name not in before.job_errors:
            about = {"check": check, "subject": finding.subject, "code": finding.code}
            draft.add_event(EventType.JOB_ERROR, finding.message, remedy=Remedy.RESTART_JOB, **about)
    draft.record.results[check] = LatestResult(_summarize(report, options), (*streaks.values(),), (*job_errors,))


def wants_retry(record: Record, plan: Plan, check: str) -> bool:
    """Whether the check has just seen something bad that needs more tries to count."""
    if check not in record.results or check not in plan.checks:
        return False
    return any(streak.tries < plan.checks[check].fail_after for streak in record.results[check].streaks)


def _extend_streak(
    draft: RecordDraft, options: CheckPolicy, before: LatestResult, finding: Finding, judged: Container[str]
) -> FailureStreak:
    now = draft.now
    # A failure that eases to a warning has been at least a warning all along.
    earlier = [old for old in before.streaks if old.outcome in (finding.outcome, Outcome.FAIL)]
    # A check that names another subject at each try, such as a process id, has failed all along too.
    own = [old for old in earlier if old.subject == finding.subject] or [o for o in earlier if o.subject not in judged]
    old = own[0] if own else FailureStreak(finding.subject, finding.outcome, now.time, now.clock)
    in_grace = draft.record.pending and now.uptime < draft.plan.boot_grace and not options.deep
    excused = in_grace and finding.outcome is Outcome.FAIL
    tries = min(old.tries + 1, options.fail_after)
    return replace(old, subject=finding.subject, outcome=finding.outcome, tries=tries, excused=excused)


def _is_job_error(finding: Finding, options: CheckPolicy) -> bool:
    finding = as_configured(options.codes, finding)
    return finding.outcome in (Outcome.WARN, Outcome.FAIL) and finding.remedy is Remedy.RESTART_JOB


def _summarize(report: CheckReport, options: CheckPolicy) -> CheckResult:
    def outcome(finding: Finding) -> Outcome:
        if is_problem(finding):
            return Outcome.FAIL if is_critical(finding, options) else Outcome.WARN
        return Outcome.PASS if _is_job_error(finding, options) else finding.outcome

    findings = [as_configured(options.codes, finding) for finding in report.findings]
    worst = max(map(outcome, findings), key=_RANK.__getitem__)
    messages = [finding.message for finding in findings if outcome(finding) is worst and finding.message]
    more = f" (and {len(messages) - 1} more)" if len(messages) > 1 else ""
    return CheckResult(report.check, worst, round(report.duration * 1000, 1), one_line("".join(messages[:1]) + more))
