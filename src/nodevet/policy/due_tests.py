"""Decides which tests the node's faults call for, and when the periodic tests are due."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from nodevet.model import AGENT, MIRROR_UNREAD, Fault, Outcome, Scope
from nodevet.policy import recovery, suspicion
from nodevet.policy.effect import Effect, effects
from nodevet.policy.plan import Plan
from nodevet.policy.record import Record, TrackedFault


class DueTests(NamedTuple):
    """A run of tests that some faults wait for."""

    names: frozenset[str]
    faults: frozenset[str]  # their keys
    reason: str
    gpus: frozenset[str] | None = None  # None means the whole node
    gives_way: bool = False
    sustained: bool = False  # it looks for what showed only after minutes of load
    again: bool = False  # each of the tests has tried before, and could not tell


class _Waiting(NamedTuple):
    tracked: TrackedFault
    effect: Effect
    tests: Mapping[str, bool]  # whether each has tried before


def may_test(record: Record) -> bool:
    """Whether the agent may start tests by itself. A node that is still coming up would fail them for nothing."""
    return not (record.maintenance or record.pending or awaits_mirror(record))


def awaits_mirror(record: Record) -> bool:
    return any(tracked.matches((AGENT, MIRROR_UNREAD)) and not tracked.repaired for tracked in record.faults.values())


def find_due_tests(record: Record, plan: Plan, *, by_device: bool, retry: bool) -> DueTests | None:
    """The most urgent run. What keeps work out comes first, and only that run waits for jobs to end.

    `by_device` says that work goes on beside a faulty GPU. With `retry`, a test that could not tell is due again.
    """
    faults = [(tracked, effect) for tracked, effect in effects(record, plan) if effect.counts]
    waiting = [_Waiting(*each, _list_tests(*each, plan, retry=retry)) for each in faults]
    waiting = [each for each in waiting if each.tests]
    urgent = [each for each in waiting if each.tracked.repaired and each.effect.fault.stops_work]
    if not (chosen := urgent or [each for each in waiting if each.tracked.repaired] or waiting):
        return None
    in_service = by_device and not any(e.fault.stops_work and e.fault.scope is Scope.NODE for _, e in faults)
    narrow = urgent and in_service and all(recovery.is_of_one_device(each.effect) for each in urgent)
    return DueTests(
        names=frozenset(name for each in chosen for name in each.tests),
        faults=frozenset(each.tracked.key for each in chosen),
        reason=_describe(chosen[0].effect.fault, repaired=chosen[0].tracked.repaired),
        gpus=frozenset(each.tracked.subject for each in urgent) if narrow else None,
        gives_way=not urgent,
        sustained=any(each.tracked.code in suspicion.ASK_FOR_TEST for each in chosen),
        again=all(tried for each in chosen for tried in each.tests.values()),
    )


def _list_tests(tracked: TrackedFault, effect: Effect, plan: Plan, *, retry: bool) -> dict[str, bool]:
    tests = suspicion.tests_left(tracked, effect, plan)
    for name, said in tracked.awaiting.items():
        if name in plan.checks and plan.checks[name].deep and (not said or said.startswith(Outcome.UNKNOWN)):
            tests[name] = bool(said)
    return {name: tried for name, tried in tests.items() if retry or not tried}


def _describe(fault: Fault, *, repaired: bool) -> str:
    return f"{'to verify' if repaired else 'to look into'} {fault.code} on {fault.subject}"


def seconds_until_periodic(record: Record, plan: Plan, time: datetime, every: float) -> float | None:
    """Seconds until the test that ran longest ago is due. None if the node has no tests, or is out of service."""
    times = [record.last_tested.get(name) for name, options in plan.checks.items() if options.deep]
    if not times or any(effect.counts and effect.fault.stops_work for _, effect in effects(record, plan)):
        return None
    ages = [(time - last).total_seconds() if last and last - time < timedelta(hours=1) else every for last in times]
    return every - max(ages)  # a run that lies far in the future was dated by a wrong clock
