"""Says in a sentence what would clear a fault."""

import shlex

from nodevet.config import Duration
from nodevet.model import AGENT, ClearsOn, Fault
from nodevet.policy import suspicion
from nodevet.policy.effect import CLEARS_ON_REPAIR, Effect, lifetime
from nodevet.policy.plan import Plan
from nodevet.policy.record import Record, TrackedFault
from nodevet.policy.recovery import find_clearing_check, passes_needed, reset_target

_RUN_TESTS = "nodevet test"


def describe_recovery(record: Record, plan: Plan, tracked: TrackedFault, effect: Effect) -> str:
    fault, occurrence = effect.fault, effect.finding.occurrence
    names = shlex.join([fault.check, fault.subject, fault.code])
    passes = _describe_passes(record, plan, tracked, effect)
    if suspicion.asks_for_test(tracked):
        return _describe_suspicion(plan, tracked, effect, names)
    ways = [_describe_repair(tracked, fault, f"nodevet clear {names}") or (None if occurrence else passes)]
    if occurrence and fault.clears_on not in (ClearsOn.VERIFICATION, ClearsOn.OPERATOR):
        ways += ["a line in the log that says it has recovered" if occurrence.recovers else None, passes]
        if lasts := lifetime(effect.finding):
            ways.append(f"{Duration(lasts)} with no repeat")
        if fault.clears_on not in CLEARS_ON_REPAIR.values():
            ways.append(f"an operator: nodevet clear {names}" if occurrence.survives_reboot else "a reboot")
    if effect.finding.lost:
        ways.append(
            f"an operator who accepts {'it' if effect.finding.unusual else 'the loss'}: nodevet clear --forget {names}"
        )
    return "; or ".join(filter(None, ways))


def _describe_suspicion(plan: Plan, tracked: TrackedFault, effect: Effect, names: str) -> str:
    if suspicion.is_untestable(tracked, plan):
        lasts = lifetime(effect.finding)
        other = f"{Duration(lasts)} with no repeat" if lasts else f"an operator: nodevet clear {names}"
        return f"{other}, as no test can load this GPU ({_RUN_TESTS} says why)"
    due = False in suspicion.tests_left(tracked, effect, plan).values()
    return f"a pass of the tests{', which run when the node is next idle' if due else ''}: {_RUN_TESTS}"


def _describe_passes(record: Record, plan: Plan, tracked: TrackedFault, effect: Effect) -> str | None:
    check = find_clearing_check(record, effect)
    if not check or not (options := plan.checks.get(check)):
        return None
    needed = passes_needed(tracked, effect, options)
    passes = f"{needed} passes of {check} in a row" if needed > 1 else f"a pass of {check}"
    if options.deep:
        return f"{passes}, which runs only on request: {_RUN_TESTS}"
    longer = ", more than usual as it keeps returning" if needed > options.recover_after else ""
    return f"{passes}, {options.every} apart{longer} ({tracked.passes} so far)" if needed > 1 else passes


def _describe_repair(tracked: TrackedFault, fault: Fault, by_hand: str) -> str | None:
    match fault.clears_on:
        case ClearsOn.PASSES | ClearsOn.RECOVERY | ClearsOn.EXPIRY:
            return None
        case ClearsOn.RESET:
            return f"a reset of the {reset_target(fault.subject)} or a reboot, then passing checks"
        case ClearsOn.REBOOT:
            return "a reboot, then passing checks"
        case ClearsOn.REPLACEMENT if fault.uuid:
            return "another device in the slot, then passing checks"
        case ClearsOn.VERIFICATION:
            return _describe_verification(tracked, fault)
        case ClearsOn.OPERATOR if tracked.repairs:
            return f"an operator, as it outlived {len(tracked.repairs)} resets or reboots: {by_hand}"
        case _:
            return f"an operator: {by_hand}"


def _describe_verification(tracked: TrackedFault, fault: Fault) -> str:
    waits = ", ".join(f"{name} ({said})" if said else name for name, said in tracked.awaiting.items())
    sentence = f"{'' if fault.check == AGENT else 'repaired; '}waiting for a pass of {waits}"
    if not tracked.deep:
        return sentence
    if any(tracked.awaiting.values()):
        return f"{sentence}; to try again: {_RUN_TESTS}"
    return f"{sentence}; the agent runs {_RUN_TESTS} itself, once no job is in the way"
