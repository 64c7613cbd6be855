"""From the record to the one verdict, and from the verdict to whether work may start."""

import shlex
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import asdict, replace

from nodevet.config import Duration
from nodevet.model import (
    OPERATOR,
    PCI_ADDRESS,
    CheckResult,
    ClearsOn,
    Decision,
    Fault,
    Gpu,
    Granted,
    Mode,
    Outcome,
    Refused,
    Remedy,
    Scope,
    Severity,
    State,
    Subject,
    Verdict,
    stamp,
)
from nodevet.policy.effect import CLEARS_ON_REPAIR, Effect, effect_by_check, effects, lifetime
from nodevet.policy.lifecycle import pending_checks
from nodevet.policy.plan import Plan, strength
from nodevet.policy.record import Record, TrackedFault
from nodevet.policy.recovery import find_clearing_check, passes_needed


def verdict(record: Record, plan: Plan, warnings: Sequence[Fault] = ()) -> Verdict:
    """`warnings` are warnings about the agent itself, which last only as long as their cause."""
    ours = [(tracked, effect) for tracked, effect in effects(record, plan) if _ours(effect.fault, record, plan)]
    shown = [
        replace(effect.fault, recovery=_recovery(record, plan, each, effect)) for each, effect in ours if effect.counts
    ]
    faults = sorted([*shown, *warnings], key=_root_cause_first)
    worst = [f.remedy for f in faults if (f.stops_work, f.severity) == (faults[0].stops_work, faults[0].severity)]
    checks = tuple(_results(record, plan, ours))
    waiting = tuple(pending_checks(record, plan)) if record.pending and not record.maintenance else ()
    doubts = [check for check in checks if check.outcome is Outcome.UNKNOWN and check.name not in record.silences]

    mild = State.DEGRADED if faults or doubts else State.HEALTHY
    critical = [fault for fault in faults if fault.severity is Severity.CRITICAL and not fault.silenced]
    enforced = State.UNHEALTHY if critical else State.PENDING if record.pending else mild
    if any(fault.stops_work for fault in faults):
        state, reason = State.UNHEALTHY, faults[0].message
    elif record.pending and plan.mode is Mode.ENFORCE:
        state, reason = State.PENDING, _starting(waiting, record)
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
        silences=tuple(record.silences.values()),
        maintenance=record.maintenance,
    )


def _root_cause_first(fault: Fault) -> tuple[object, ...]:
    weight = not fault.stops_work, fault.severity is not Severity.CRITICAL, fault.shared
    return *weight, fault.secondary, -strength(fault.remedy), not Subject.is_gpu(fault.subject), fault.since


def _ours(fault: Fault, record: Record, plan: Plan) -> bool:
    """The kernel's log tells of every GPU, but an agent inside an allocation judges only those that it can see."""
    if not plan.confined or fault.scope is Scope.NODE or fault.check == OPERATOR:
        return True
    visible = [subject for subject, device in record.devices.items() if device.index is not None]
    return not visible or fault.subject in visible


def _results(record: Record, plan: Plan, ours: Sequence[tuple[TrackedFault, Effect]]) -> Iterator[CheckResult]:
    """Each check's latest result. A log that has gone quiet has not thereby passed."""
    logged: dict[str, list[Fault]] = {}
    for tracked, _ in ours:
        for check in () if tracked.polled or tracked.repaired else tracked.findings:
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


def untested(verdict: Verdict) -> str | None:
    """Why a run of the deep group was no test of the node; None if it was one."""
    deep = [check for check in verdict.checks if check.deep]
    doubts = [check for check in deep if check.outcome is Outcome.UNKNOWN]
    if not doubts and all(check.outcome is Outcome.SKIP for check in deep):
        doubts = deep
    return f"{verdict.node} was not tested: {doubts[0].name}: {doubts[0].message}" if doubts else None


def may_start(verdict: Verdict, gpus: Collection[str | int] | None = None) -> bool:
    """Whether work may start on these GPUs, given by index, UUID or PCI address. None means all."""
    return bool(admit(verdict, gpus))


def admit(verdict: Verdict, gpus: Collection[str | int] | None = None) -> Decision:
    """Like `may_start`, with the reason for a refusal."""
    subjects = subjects_of(verdict, gpus)
    for fault in verdict.faults:
        if fault.stops_work and (fault.scope is Scope.NODE or subjects is None or fault.subject in subjects):
            return Refused(f"{fault.check}: {fault.message}")
    if verdict.state is State.PENDING:
        return Refused(verdict.reason)
    if verdict.state is State.UNHEALTHY and (verdict.waiting_for or verdict.maintenance):
        # Another GPU's fault hides that the node is pending.
        return Refused("in maintenance" if verdict.maintenance else "starting")
    return Granted()


def obstacle(verdict: Verdict, gpus: Collection[str | int] | None = None) -> str:
    answer = admit(verdict, gpus)
    return answer.reason if isinstance(answer, Refused) else ""


def disruptions(verdict: Verdict, gpus: Collection[str | int] | None = None) -> list[Fault]:
    """The faults that work which is already running should be taken away from. A shared one is as bad elsewhere."""
    subjects = subjects_of(verdict, gpus)
    hits = [fault for fault in verdict.faults if fault.stops_work and not fault.shared]
    return [fault for fault in hits if fault.scope is Scope.NODE or subjects is None or fault.subject in subjects]


def subjects_of(verdict: Verdict, gpus: Collection[str | int] | None) -> set[str] | None:
    """None for all, which is also the safe reading of a name that we don't know."""
    if gpus is None:
        return None
    subjects = set()
    for name in (str(gpu).strip().lower().removeprefix("gpu:") for gpu in gpus):
        # Two can share an index: a lost GPU keeps its own, while those after it move down.
        known = {gpu.subject for gpu in verdict.gpus if name in (gpu.uuid.lower(), str(gpu.index))}
        if not known and not PCI_ADDRESS.fullmatch(name):
            return None
        subjects |= known or {Subject.gpu(name)}
    return subjects


def _starting(waiting: Sequence[str], record: Record) -> str:
    if record.maintenance:  # without the operator's note: schedulers show this to everybody
        return f"in maintenance until {stamp(record.maintenance.until)}"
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


def _recovery(record: Record, plan: Plan, tracked: TrackedFault, effect: Effect) -> str:
    """What would clear the fault, as a sentence."""
    fault, once = effect.fault, effect.finding.occurrence
    names = shlex.join([fault.check, fault.subject, fault.code])
    passes = _passes(record, plan, tracked, effect)
    ways = [_main_way(tracked, fault, f"nodevet clear {names}") or ("" if once else passes)]
    if once and fault.clears_on not in (ClearsOn.VERIFICATION, ClearsOn.OPERATOR):
        ways += ["a line in the log that says it has recovered" if once.recovers else "", passes]
        if lasts := lifetime(effect.finding):
            ways.append(f"{Duration(lasts)} with no repeat")
        if fault.clears_on not in CLEARS_ON_REPAIR.values():
            ways.append(f"an operator: nodevet clear {names}" if once.survives_reboot else "a reboot")
    if effect.finding.lost:
        ways.append(f"an operator who accepts the loss: nodevet clear --forget {names}")
    return "; or ".join(filter(None, ways))


def _passes(record: Record, plan: Plan, tracked: TrackedFault, effect: Effect) -> str:
    if not (options := plan.checks.get(check := find_clearing_check(record, effect))):
        return ""
    needed = passes_needed(tracked, effect, options)
    passes = f"{needed} passes of {check} in a row" if needed > 1 else f"a pass of {check}"
    if options.deep:
        return f"{passes}, which runs only on request: nodevet gate --fresh --group deep"
    longer = ", more than usual as it keeps returning" if needed > options.recover_after else ""
    return f"{passes}, {options.every} apart{longer} ({tracked.passes} so far)" if needed > 1 else passes


def _main_way(tracked: TrackedFault, fault: Fault, by_hand: str) -> str:
    match fault.clears_on:
        case ClearsOn.PASSES | ClearsOn.RECOVERY | ClearsOn.EXPIRY:
            return ""
        case ClearsOn.RESET:
            return "a reset of the GPU or a reboot, then passing checks"
        case ClearsOn.REBOOT:
            return "a reboot, then passing checks"
        case ClearsOn.REPLACEMENT if fault.uuid:
            return "another device in the slot, then passing checks"
        case ClearsOn.VERIFICATION:
            waits = ", ".join(f"{name} ({said})" if said else name for name, said in tracked.awaiting.items())
            again = (
                "; to try again: nodevet gate --fresh --group deep"
                if tracked.deep and any(tracked.awaiting.values())
                else ""
            )
            idle = ", run once the GPUs are idle" if tracked.deep and not again else ""
            return f"repaired; waiting for a pass of {waits}{idle}{again}"
        case ClearsOn.OPERATOR if tracked.repairs:
            return f"an operator, as it outlived {len(tracked.repairs)} resets or reboots: {by_hand}"
        case _:
            return f"an operator: {by_hand}"
