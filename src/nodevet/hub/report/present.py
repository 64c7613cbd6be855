"""Completes a node's timeline from its verdict, where the events that led to that verdict are missing."""

from collections.abc import Iterable

from msgspec.structs import replace

from nodevet.api.fleet import SILENT
from nodevet.hub.records import NodeRecord, cause_of
from nodevet.hub.report.marks import Mark, MarkKind, Trait
from nodevet.hub.report.timeline import FOREVER, MAINTENANCE, Replay, Timeline, fault_key
from nodevet.model import Fault, Scope, State

_LAST = 1 << 62  # a `seq` after all that are stored
_CLOCK_SLACK = 5.0  # seconds; the hub shifts a node's times, and not twice by quite the same amount


def agrees(timeline: Timeline, node: NodeRecord) -> bool:
    """Whether the node's events lead to what the hub shows of it now."""
    is_away = bool(timeline.absences) and timeline.absences[-1][1] == FOREVER
    return not is_away and not _is_starting(node) and timeline.standing == _standing(node)


def complete(marks: list[Mark], node: NodeRecord, joined: float, now: float) -> Timeline:
    """The timeline of the marks, and of those that it takes to end at the node's present state."""
    replay, verdict = Replay(marks, now), node.verdict
    had, has, since = set(replay.timeline.standing), set(_standing(node)), node.since.timestamp()
    latest = {fault_key(mark.check, mark.subject, mark.code): mark.time for mark in marks if mark.code}
    missing = []

    def add(does: MarkKind, *after: MarkKind, time: float = since) -> None:
        missing.append(Mark(max([time, *(mark.time for mark in marks if mark.does in after)]), _LAST, does))

    stopping = {fault_key(f.check, f.subject, f.code): f for f in verdict.faults if f.stops_work}
    for key, fault in stopping.items():
        if not (key in replay.faults and replay.faults[key].stops_work):
            time = max(latest[key], since) if key in latest else fault.since.timestamp()
            missing.append(replace(opening_mark(fault, time), seq=_LAST))
    for key, tracked in replay.faults.items():
        if tracked.stops_work and key not in stopping:
            time = max(tracked.mark.time, since, *(fault.since.timestamp() for fault in stopping.values()))
            missing.append(Mark(time, _LAST, MarkKind.RETIRE, check=tracked.check, subject=key[1], code=key[2]))
    if node.silent != (SILENT in had):
        add(MarkKind.FALL_SILENT if node.silent else MarkKind.BE_HEARD, MarkKind.FALL_SILENT, MarkKind.BE_HEARD)
    if MAINTENANCE in had - has:
        add(MarkKind.END_MAINTENANCE, MarkKind.MAINTAIN)
    elif verdict.maintenance and MAINTENANCE in has - had:
        time = max([since, *(mark.time for mark in marks if mark.does is MarkKind.END_MAINTENANCE)])
        if time < (until := verdict.maintenance.until.timestamp()):
            missing.append(Mark(time, _LAST, MarkKind.MAINTAIN, until=until))
    if not verdict.closing_hold and not had.isdisjoint(("test", "repair")):
        add(MarkKind.END_HOLD, MarkKind.HOLD)
    if _is_starting(node):
        add(MarkKind.FIRST_PASS, MarkKind.BOOT, MarkKind.END_MAINTENANCE, time=now)
    if replay.timeline.absences and replay.timeline.absences[-1][1] == FOREVER:
        add(MarkKind.NOTHING, MarkKind.FORGET, time=joined)
    return Replay(sorted([*marks, *missing])).timeline


def opening_mark(fault: Fault, time: float) -> Mark:
    traits = int(Trait.CRITICAL | Trait.DEVICE * (fault.scope is Scope.DEVICE))
    return Mark(time, 0, MarkKind.OPEN, traits, cause_of(fault), fault.check, fault.subject, fault.code)


def find_untold_marks(timeline: Timeline, untold: Iterable[Mark]) -> list[Mark]:
    """The beginning and the end of each past fault that only verdicts have shown, unless the events show an outage."""
    marks: list[Mark] = []
    for mark in untold:
        is_told = any(each.start <= mark.until and mark.time - _CLOCK_SLACK <= each.end for each in timeline.outages)
        if mark.time < mark.until and not is_told:
            marks += mark, replace(mark, time=mark.until, does=MarkKind.RETIRE)
    return marks


def _is_starting(node: NodeRecord) -> bool:
    return node.verdict.starting and node.verdict.state is State.PENDING


def _standing(node: NodeRecord) -> list[str]:
    verdict = node.verdict
    causes = [" ".join(fault_key(f.check, f.subject, f.code)) for f in verdict.faults if f.stops_work]
    causes += [SILENT] * node.silent + [MAINTENANCE] * bool(verdict.maintenance and not verdict.maintenance.admits_jobs)
    return sorted({*causes, hold.kind.value} if verdict.holds and (hold := verdict.closing_hold) else {*causes})
