"""Follows a warning that asks for a test, such as a GPU that ran hot under a job, until the tests have answered."""

from collections.abc import Sequence

from msgspec.structs import replace

from nodevet.model import Finding, HoldKind, Outcome
from nodevet.policy import recovery
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import Effect, is_problem
from nodevet.policy.plan import Plan
from nodevet.policy.record import Record, TrackedFault

ASK_FOR_TEST = ("gpu-hot", "gpu-slow")
LASTS_UNTESTED = 86400.0  # seconds with no repeat, once it is known that no test can judge the subject


def asks_for_test(tracked: TrackedFault) -> bool:
    return tracked.code in ASK_FOR_TEST and not (tracked.polled or tracked.repaired)


def is_under_test(record: Record, finding: Finding) -> bool:
    """Whether a finding asks for a test of what a test is loading. Then one test would lead to the next, for ever."""
    hold = record.find_hold(HoldKind.TEST)
    loaded = hold and not hold.waiting and (not hold.subjects or finding.subject in hold.subjects)
    return finding.code in ASK_FOR_TEST and bool(loaded)


def tests_left(tracked: TrackedFault, effect: Effect, plan: Plan) -> dict[str, bool]:
    """The tests that have yet to judge the warning's subject, and for each whether it has tried and could not tell."""
    if not (asks_for_test(tracked) and effect.counts) or effect.fault.silenced:
        return {}
    outcomes = {name: tracked.tested.get(name) for name in plan.gpu_tests}
    return {name: bool(outcome) for name, outcome in outcomes.items() if outcome in (None, Outcome.UNKNOWN)}


def apply_test(draft: RecordDraft, check: str, findings: Sequence[Finding], gpus: frozenset[str] | None) -> None:
    """Takes a test's answer for each such warning. One clears when a test has passed, and no other has objected."""
    for tracked in draft.faults() if check in draft.plan.gpu_tests else ():
        if not asks_for_test(tracked) or (gpus is not None and tracked.subject not in gpus):
            continue
        about = recovery.findings_about(tracked.subject, findings, deep=True)
        outcomes = {Outcome.FAIL if is_problem(finding) else finding.outcome for finding in about}
        outcome = next(
            (each for each in (Outcome.FAIL, Outcome.UNKNOWN, Outcome.PASS) if each in outcomes), Outcome.SKIP
        )
        tracked = replace(tracked, tested=tracked.tested | {check: outcome})
        draft.put_fault(tracked)
        if {tracked.tested.get(name) for name in draft.plan.gpu_tests} - {Outcome.SKIP} == {Outcome.PASS}:
            recovery.close_fault(draft, tracked, "the tests passed")


def is_untestable(tracked: TrackedFault, plan: Plan) -> bool:
    return asks_for_test(tracked) and all(tracked.tested.get(name) is Outcome.SKIP for name in plan.gpu_tests)


def shorten_untestable(draft: RecordDraft) -> None:
    """Lets the warnings expire sooner that no test can answer."""
    for tracked in draft.faults():
        for check, stored in tracked.findings.items() if is_untestable(tracked, draft.plan) else ():
            if (occurrence := stored.finding.occurrence) and occurrence.lasts > LASTS_UNTESTED:
                finding = replace(stored.finding, occurrence=replace(occurrence, lasts=LASTS_UNTESTED))
                tracked = replace(tracked, findings=tracked.findings | {check: replace(stored, finding=finding)})
                draft.put_fault(tracked)
