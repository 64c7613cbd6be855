"""Derives the verdict from the record."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from nodevet.model import (
    CheckResult,
    Fault,
    Gpu,
    Hold,
    Mode,
    Outcome,
    Remedy,
    Scope,
    Severity,
    State,
    Subject,
    Verdict,
    format_utc,
)
from nodevet.model.verdicts import HOLD_IN_WAITING_FOR, KEPT_IN
from nodevet.policy.advice import describe_recovery
from nodevet.policy.effect import Effect, effect_by_check, effects, is_ignored, is_in_view, options_of
from nodevet.policy.lifecycle import pending_checks
from nodevet.policy.plan import Plan, strength
from nodevet.policy.record import Record, TrackedFault


def verdict(record: Record, plan: Plan, warnings: Sequence[Fault] = ()) -> Verdict:
    """The node's verdict. `warnings` are about the agent itself, and last only as long as their cause."""
    own = [(tracked, effect) for tracked, effect in effects(record, plan) if is_in_view(effect.fault, record, plan)]
    shown = [
        replace(effect.fault, recovery=describe_recovery(record, plan, tracked, effect))
        for tracked, effect in own
        if effect.counts
    ]
    faults = sorted([*shown, *warnings], key=_root_cause_first)
    worst = [f.remedy for f in faults if (f.stops_work, f.severity) == (faults[0].stops_work, faults[0].severity)]
    checks = tuple(_results(record, plan, own))
    waiting = tuple(pending_checks(record, plan)) if record.pending and not record.maintenance else ()
    doubts = [check for check in checks if check.outcome is Outcome.UNKNOWN and check.name not in record.silences]

    closed = record.pending and not (record.maintenance and record.maintenance.admits_jobs)
    hold = record.work_hold if record.work_hold and not record.work_hold.admits_jobs else None
    pending = closed or hold
    mild = State.DEGRADED if faults or doubts else State.HEALTHY
    critical = [fault for fault in faults if fault.severity is Severity.CRITICAL and not fault.silenced]
    enforced = State.UNHEALTHY if critical else State.PENDING if pending else mild
    if any(fault.stops_work for fault in faults):
        state, reason = State.UNHEALTHY, faults[0].message
        if hold and not waiting and _reaches_past_faults(hold, faults):
            waiting = (HOLD_IN_WAITING_FOR,)
    elif pending and plan.mode is Mode.ENFORCE:
        state, reason = State.PENDING, hold.sentence if hold and not closed else _pending_reason(waiting, record)
    elif faults and faults[0].capped:
        state, reason = mild, f"{faults[0].message}{KEPT_IN}{record.cap.reason or 'the hub is being asked'}"
    else:
        state, reason = mild, "".join([*(f.message for f in faults), *(f"{c.name}: {c.message}" for c in doubts)][:1])
    return Verdict(
        node=plan.node,
        state=state,
        remedy=max(worst, key=strength, default=Remedy.NONE),
        reason=reason,
        would_be=enforced if enforced is not state else None,
        faults=tuple(faults),
        checks=checks,
        gpus=_gpus(record, faults),
        waiting_for=waiting,
        silences=record.all_silences,
        maintenance=record.maintenance,
        holds=record.holds,
    )


def _reaches_past_faults(hold: Hold, faults: Sequence[Fault]) -> bool:
    """Whether the hold keeps out any work that the faults would let in."""
    stops = [fault for fault in faults if fault.stops_work]
    if any(fault.scope is Scope.NODE for fault in stops):
        return False
    return not hold.subjects or not {fault.subject for fault in stops}.issuperset(hold.subjects)


def _root_cause_first(fault: Fault) -> tuple[object, ...]:
    weight = not fault.stops_work, not fault.capped, fault.severity is not Severity.CRITICAL, fault.shared
    allocatable = Subject.abilities(fault.subject).allocatable
    return *weight, fault.secondary, -strength(fault.remedy), not allocatable, fault.since


def _results(record: Record, plan: Plan, own: Sequence[tuple[TrackedFault, Effect]]) -> Iterator[CheckResult]:
    """Each check's latest result. A log check with an open fault shows that, however quiet its log is now."""
    logged: dict[str, list[Fault]] = {}
    for tracked, _ in own:
        for check in () if tracked.polled or tracked.repaired else tracked.findings:
            if not is_ignored(tracked.findings[check].finding, options_of(record, check)):
                logged.setdefault(check, []).append(effect_by_check(record, plan, tracked, check).fault)
    for name in (name for name in plan.checks if name in record.results):
        result = record.results[name].summary
        if name in logged and result.outcome is not Outcome.FAIL:
            first = min(logged[name], key=_root_cause_first)
            if first.severity is Severity.CRITICAL:
                result = replace(result, outcome=Outcome.FAIL, message=first.message)
            elif result.outcome is Outcome.PASS:
                result = replace(result, outcome=Outcome.WARN, message=first.message)
        yield replace(result, deep=True) if plan.checks[name].deep else result


def find_reason_untested(verdict: Verdict) -> str | None:
    """Why a run of the deep group was no test of the node; None if it was one."""
    deep = [check for check in verdict.checks if check.deep]
    doubts = [check for check in deep if check.outcome is Outcome.UNKNOWN]
    if not doubts and all(check.outcome is Outcome.SKIP for check in deep):
        doubts = deep
    return f"{verdict.node} was not tested: {doubts[0].name}: {doubts[0].message}" if doubts else None


def _pending_reason(waiting: Sequence[str], record: Record) -> str:
    if record.maintenance:  # without the operator's note: schedulers show this to everybody
        return f"in maintenance until {format_utc(record.maintenance.until)}"
    failing = next((record.results[name].summary for name in waiting if name in record.results), None)
    if failing:
        return f"starting: waiting for {failing.name} to pass: {failing.message}"
    return f"starting: waiting for {', '.join(waiting[:5])}{' and more' if len(waiting) > 5 else ''} to report"


def _gpus(record: Record, faults: Sequence[Fault]) -> tuple[Gpu, ...]:
    gpus = []
    for subject in sorted(filter(Subject.is_gpu, {*record.devices, *(fault.subject for fault in faults)})):
        own = [fault for fault in faults if fault.subject == subject]
        state = State.UNHEALTHY if any(f.stops_work for f in own) else State.DEGRADED if own else State.HEALTHY
        device = record.devices.get(subject)
        gpus.append(Gpu(subject, state, **asdict(device)) if device else Gpu(subject, state))
    return tuple(gpus)
