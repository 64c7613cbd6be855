"""From the record to the one verdict, and from the verdict to whether work may start."""

import shlex
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from nodevet.model import (
    PCI_ADDRESS,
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
)
from nodevet.policy.lifecycle import waiting_for
from nodevet.policy.record import Case, Record
from nodevet.policy.recovery import passes_needed
from nodevet.policy.terms import Plan

_STRENGTH = {remedy: rank for rank, remedy in enumerate(Remedy)}


def verdict(record: Record, plan: Plan, notices: Sequence[Fault] = ()) -> Verdict:
    """`notices` are warnings about the agent itself, which last only as long as their cause."""
    faults = [*(_shown(case, record, plan) for case in record.cases.values()), *notices]
    faults.sort(key=lambda f: (not f.stops_work, f.severity is not Severity.CRITICAL, -_STRENGTH[f.remedy], f.since))
    checks = tuple(record.results[name].summary for name in plan.checks if name in record.results)
    waiting = tuple(waiting_for(record, plan)) if record.pending else ()
    doubts = [check for check in checks if check.outcome is Outcome.UNKNOWN and check.name not in record.silences]

    mild = State.DEGRADED if faults or doubts else State.HEALTHY
    critical = [fault for fault in faults if fault.severity is Severity.CRITICAL and not fault.silenced]
    enforced = State.UNHEALTHY if critical else State.PENDING if record.pending else mild
    if any(fault.stops_work for fault in faults):
        state, reason = State.UNHEALTHY, faults[0].message
    elif record.pending and plan.mode is Mode.ENFORCE:
        state, reason = State.PENDING, _starting(waiting, record)
    else:
        state, reason = (
            mild,
            faults[0].message if faults else f"{doubts[0].name}: {doubts[0].message}" if doubts else "",
        )
    return Verdict(
        node=plan.node,
        state=state,
        remedy=faults[0].remedy if faults else Remedy.NONE,
        reason=reason,
        would_be=enforced if enforced is not state else None,
        faults=tuple(faults),
        checks=checks,
        gpus=_gpus(record, faults),
        waiting_for=waiting,
        silences=tuple(record.silences.values()),
    )


def may_start(verdict: Verdict, gpus: Collection[str] | None = None) -> bool:
    """`gpus` are those that the work will use, by index, UUID or PCI address. None means all."""
    return not obstacle(verdict, gpus)


def obstacle(verdict: Verdict, gpus: Collection[str] | None = None) -> str:
    """Why such work may not start, or ""."""
    subjects = _subjects(verdict, gpus)
    for fault in verdict.faults:
        if fault.stops_work and (fault.scope is Scope.NODE or subjects is None or fault.subject in subjects):
            return f"{fault.check}: {fault.message}"
    if verdict.state is State.PENDING:
        return verdict.reason
    if verdict.state is State.UNHEALTHY and verdict.waiting_for:  # another GPU's fault hides that it is pending
        return "starting"
    return ""


def _subjects(verdict: Verdict, gpus: Collection[str] | None) -> set[str] | None:
    """None for all, which is also the safe reading of a name that we don't know."""
    if gpus is None:
        return None
    known = {name.lower(): gpu.subject for gpu in verdict.gpus for name in (gpu.uuid, str(gpu.index))}
    subjects = set()
    for name in (gpu.strip().lower().removeprefix("gpu:") for gpu in gpus):
        if name not in known and not PCI_ADDRESS.fullmatch(name):
            return None
        subjects.add(known.get(name) or Subject.gpu(name))
    return subjects


def _starting(waiting: Sequence[str], record: Record) -> str:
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
        gpus.append(Gpu(subject, state, device.uuid, device.index) if device else Gpu(subject, state))
    return tuple(gpus)


def _shown(case: Case, record: Record, plan: Plan) -> Fault:
    check = case.fault.check
    silenced = check in record.silences
    return replace(case.fault, recovery=_recovery(case, plan), observed=plan.observes(check), silenced=silenced)


def _recovery(case: Case, plan: Plan) -> str:
    fault = case.fault
    by_hand = f"nodevet clear {shlex.join([fault.check, fault.subject, fault.code])}"
    match fault.clears_on:
        case ClearsOn.PASSES if terms := plan.checks.get(fault.check):
            needed = passes_needed(case, terms)
            passes = f"{needed} passes of {fault.check} in a row" if needed > 1 else f"a pass of {fault.check}"
            if terms.deep:
                return f"{passes}, which runs only on request: nodevet gate --fresh --group deep"
            longer = ", more than usual as it keeps returning" if needed > terms.recover_after else ""
            return f"{passes}, {terms.every} apart{longer} ({case.passes} so far)" if needed > 1 else passes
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
            return f"repaired; waiting for a pass of {waits}{again}"
        case ClearsOn.OPERATOR if case.repairs:
            return f"an operator, as it outlived {len(case.repairs)} resets or reboots: {by_hand}"
        case _:
            return f"an operator: {by_hand}"
