"""Keeps the spans of time in which faults stood, and the moments of errors that end a job and leave the node in."""

from collections import Counter
from datetime import timedelta

from msgspec.structs import replace

from nodevet.model import AGENT, AWAIT_TESTS, Culprit, Finding, Scope, Severity, Spell, Subject
from nodevet.policy import gaps
from nodevet.policy.codes import find_severity
from nodevet.policy.effect import CLEARS_ON_REPAIR, Effect, effects, is_failure, options_of
from nodevet.policy.plan import Plan
from nodevet.policy.record import Now, Record, SpellKind, StoredSpell

MAX_SPELLS = 100  # that have ended
SECOND = timedelta(seconds=1)
_OF_THE_FAULT = [name for name in Spell.__struct_fields__ if name not in ("since", "until", "observed")]


def update_spells(record: Record, plan: Plan, now: Now) -> None:
    """Opens, updates and ends the spells of the faults."""
    standing = {
        tracked.key: (effect.fault, kind)
        for tracked, effect in effects(record, plan)
        if (kind := _kind_of(record, effect))
    }
    before = record.spells.copy()
    for name, spell in before.items():
        if name not in standing or standing[name][1] is not spell.kind:
            _add_ended(record, replace(record.spells.pop(name), until=now.time))
    for name, (fault, kind) in standing.items():
        if name in record.spells:
            since = record.spells[name].since
        else:  # A fault's `since` is cut to the second, which must not make it overlap a job that ended before it.
            since = now.time if name in before else min(now.time, fault.since + SECOND)
        about = {field: getattr(fault, field) for field in _OF_THE_FAULT}
        record.spells[name] = StoredSpell(**about, since=since, kind=kind)


def add_moment(record: Record, now: Now, check: str, finding: Finding, culprit: Culprit) -> None:
    """Notes an error that opens no critical fault, but that isn't the fault of a job that it ends."""
    assert finding.occurrence
    since = min(finding.occurrence.time, now.time)
    until = since if since.microsecond else min(since + SECOND, now.time)  # some logs give only whole seconds
    kind = SpellKind.SUSPECT if culprit is Culprit.UNKNOWN else SpellKind.MOMENT
    spell = StoredSpell(
        check=check,
        subject=finding.subject,
        code=finding.code,
        scope=Scope.DEVICE if Subject.abilities(finding.subject).allocatable else Scope.NODE,
        message=finding.message,
        shared=finding.shared or culprit is Culprit.SHARED,
        secondary=finding.secondary,
        since=since,
        until=until,
        kind=SpellKind.SILENCED if record.is_silenced(check, finding) else kind,
    )
    ended = record.ended_spells
    for index in range(record.earlier_spells, len(ended)):  # a burst of lines, or one error from two checks
        old = ended[index]
        same = (old.subject, old.code, old.kind) == (spell.subject, spell.code, spell.kind)
        if same and old.until and old.since - until <= SECOND and since - old.until <= SECOND:
            joined = replace(old, since=min(old.since, since), until=max(old.until, until))
            record.ended_spells = (*ended[:index], joined, *ended[index + 1 :])
            return
    _add_ended(record, spell)


def _kind_of(record: Record, effect: Effect) -> SpellKind | None:
    fault, finding = effect.fault, effect.finding
    if not effect.counts or (fault.check == AGENT and fault.code in AWAIT_TESTS):
        return None
    if fault.severity is Severity.CRITICAL:
        return SpellKind.SILENCED if fault.silenced else SpellKind.CRITICAL
    if not is_failure(finding):
        return None
    # A poll that only warns, such as of the load, mostly finds what a job does itself. These find what no job does.
    lowered = find_severity(options_of(record, fault.check).codes, finding)
    return SpellKind.LOWERED if lowered or finding.occurrence or finding.remedy in CLEARS_ON_REPAIR else SpellKind.MILD


def _add_ended(record: Record, spell: StoredSpell) -> None:
    """Past the limit, the oldest spell of the noisiest check goes, so that no storm hides another check's fault."""
    ended = [*record.ended_spells, spell]
    if len(ended) > MAX_SPELLS:
        noisiest = Counter((each.check, each.kind) for each in ended).most_common(1)[0][0]
        index = next(index for index, each in enumerate(ended) if (each.check, each.kind) == noisiest)
        dropped, earlier = ended.pop(index), index < record.earlier_spells
        record.earlier_spells -= earlier
        if dropped.kind is not SpellKind.MILD:
            gaps.add_forgotten(record, dropped.until or dropped.since, "" if earlier else record.boot_id)
    record.ended_spells = tuple(ended)
