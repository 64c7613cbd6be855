"""From the record to the one verdict, and from the verdict to whether work may start."""

import shlex
from collections.abc import Collection, Sequence

from msgspec.structs import asdict, replace

from nodevet.config import Duration
from nodevet.model import (
    OPERATOR,
    PCI_ADDRESS,
    CheckResult,
    ClearsOn,
    Fault,
    Gpu,
    Mode,
    Outcome,
    Remedy,
    Scope,
    Severity,
    State,
    Subject,
    Verdict,
    stamp,
)
from nodevet.policy.lifecycle import waiting_for
from nodevet.policy.opening import REPAIRS
from nodevet.policy.record import Case, Record
from nodevet.policy.recovery import passes_needed, witness
from nodevet.policy.terms import Plan, strength


def verdict(record: Record, plan: Plan, warnings: Sequence[Fault] = ()) -> Verdict:
    """`warnings` are warnings about the agent itself, which last only as long as their cause."""
    cases = [case for case in record.cases.values() if _ours(case.fault, record, plan)]
    faults = sorted([*(_shown(case, record, plan) for case in cases), *warnings], key=_root_cause_first)
    worst = [f.remedy for f in faults if (f.stops_work, f.severity) == (faults[0].stops_work, faults[0].severity)]
    checks = tuple(
        _with_log_faults(record.results[name].summary, cases) for name in plan.checks if name in record.results
    )
    waiting = tuple(waiting_for(record, plan)) if record.pending and not record.maintenance else ()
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
    gravity = not fault.stops_work, fault.severity is not Severity.CRITICAL
    return *gravity, fault.secondary, -strength(fault.remedy), not Subject.is_gpu(fault.subject), fault.since


def _ours(fault: Fault, record: Record, plan: Plan) -> bool:
    """The kernel's log tells of every GPU, but an agent inside an allocation judges only those that it can see."""
    if not plan.confined or fault.scope is Scope.NODE or fault.check == OPERATOR:
        return True
    visible = [subject for subject, device in record.devices.items() if device.index is not None]
    return not visible or fault.subject in visible


def _with_log_faults(result: CheckResult, cases: Sequence[Case]) -> CheckResult:
    """A log that has gone quiet has not thereby passed."""
    faults = [case.fault for case in cases if case.occurrence and case.fault.check == result.name]
    faults = [fault for fault in faults if fault.clears_on is not ClearsOn.VERIFICATION]
    if not faults or result.outcome is Outcome.FAIL:
        return result
    first = min(faults, key=_root_cause_first)
    if first.severity is Severity.CRITICAL:
        return replace(result, outcome=Outcome.FAIL, message=first.message)
    return replace(result, outcome=Outcome.WARN, message=first.message) if result.outcome is Outcome.PASS else result


def may_start(verdict: Verdict, gpus: Collection[str | int] | None = None) -> bool:
    """`gpus` are those that the work will use, by index, UUID or PCI address. None means all."""
    return not obstacle(verdict, gpus)


def obstacle(verdict: Verdict, gpus: Collection[str | int] | None = None) -> str:
    """Why such work may not start, or ""."""
    subjects = subjects_of(verdict, gpus)
    for fault in verdict.faults:
        if fault.stops_work and (fault.scope is Scope.NODE or subjects is None or fault.subject in subjects):
            return f"{fault.check}: {fault.message}"
    if verdict.state is State.PENDING:
        return verdict.reason
    if verdict.state is State.UNHEALTHY and (verdict.waiting_for or verdict.maintenance):
        return "in maintenance" if verdict.maintenance else "starting"  # another GPU's fault hides that it is pending
    return ""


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
    if plan := record.maintenance:
        return f"in maintenance until {stamp(plan.until)}{plan.reason and ': '}{plan.reason}"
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


def _shown(case: Case, record: Record, plan: Plan) -> Fault:
    check = case.fault.check
    silenced = check in record.silences
    return replace(case.fault, recovery=_recovery(case, plan), observed=plan.observes(check), silenced=silenced)


def _recovery(case: Case, plan: Plan) -> str:
    ways = [_main_way(case, plan)]
    if (once := case.occurrence) and case.fault.clears_on not in (ClearsOn.VERIFICATION, ClearsOn.OPERATOR):
        ways.append("a line in the log that says it has recovered" if once.recovers else "")
        ways.append(_passes(case, plan))
        if once.lasts and case.fault.severity is Severity.WARNING:
            ways.append(f"{Duration(once.lasts)} with no repeat")
        if case.fault.clears_on not in REPAIRS.values():
            ways.append("a reboot")
    return "; or ".join(filter(None, ways))


def _passes(case: Case, plan: Plan) -> str:
    if not (terms := plan.checks.get(check := witness(case))):
        return ""
    needed = passes_needed(case, terms)
    passes = f"{needed} passes of {check} in a row" if needed > 1 else f"a pass of {check}"
    if terms.deep:
        return f"{passes}, which runs only on request: nodevet gate --fresh --group deep"
    longer = ", more than usual as it keeps returning" if needed > terms.recover_after else ""
    return f"{passes}, {terms.every} apart{longer} ({case.passes} so far)" if needed > 1 else passes


def _main_way(case: Case, plan: Plan) -> str:
    fault = case.fault
    by_hand = f"nodevet clear {shlex.join([fault.check, fault.subject, fault.code])}"
    match fault.clears_on:
        case ClearsOn.PASSES | ClearsOn.RECOVERY | ClearsOn.EXPIRY:
            return "" if case.occurrence else _passes(case, plan)
        case ClearsOn.RESET:
            return "a reset of the GPU or a reboot, then passing checks"
        case ClearsOn.REBOOT:
            return "a reboot, then passing checks"
        case ClearsOn.REPLACEMENT if fault.uuid:
            return "another device in the slot, then passing checks"
        case ClearsOn.VERIFICATION:
            waits = ", ".join(f"{name} ({said})" if said else name for name, said in case.awaiting.items())
            again = (
                "; to try again: nodevet gate --fresh --group deep" if case.deep and any(case.awaiting.values()) else ""
            )
            idle = ", run once the GPUs are idle" if case.deep and not again else ""
            return f"repaired; waiting for a pass of {waits}{idle}{again}"
        case ClearsOn.OPERATOR if case.repairs:
            return f"an operator, as it outlived {len(case.repairs)} resets or reboots: {by_hand}"
        case _:
            return f"an operator: {by_hand}"
