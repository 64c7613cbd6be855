"""What time, a boot and a new configuration do to the record."""

from datetime import timedelta

from msgspec.structs import replace

from nodevet.config import Duration
from nodevet.model import AGENT, ClearsOn, EventType, Severity, Spell
from nodevet.policy import recovery
from nodevet.policy.opening import REPAIRS_WITHIN
from nodevet.policy.record import Change, Draft, Now, Record
from nodevet.policy.terms import Plan

CLOCK_STEP = timedelta(seconds=2)  # less may be a stall between reading the two clocks


def advance(record: Record, plan: Plan, now: Now) -> Change:
    """Brings the record up to date with the clock and the plan. Every other function begins with this."""
    return begin(record, plan, now).change()


def begin(record: Record, plan: Plan, now: Now) -> Draft:
    draft = Draft(record, plan, now)
    _notice_boot(draft)
    _notice_clock(draft)
    _retire(draft)
    _expire(draft)
    settle(draft)
    return draft


def settle(draft: Draft) -> None:
    if draft.record.pending and not draft.record.maintenance and not waiting_for(draft.record, draft.plan):
        draft.record.pending = False
        draft.note(EventType.ACTION, "every quick check has reported", code="first-pass")


def waiting_for(record: Record, plan: Plan) -> list[str]:
    """The quick checks that have not reported since the boot, or that fail but don't count yet."""

    def holds(name: str) -> bool:
        if name not in record.results:
            return True
        critical = [s for s in record.results[name].suspicions if s.severity is Severity.CRITICAL]
        terms = plan.checks[name]
        # `fail_for` rides out a failover; it must not let work onto a node whose mount never came up.
        waited_out = (
            plan.boot_grace and terms.fail_for and not any(c.fault.check == name for c in record.cases.values())
        )
        return any(suspicion.excused or suspicion.tries < terms.fail_after or waited_out for suspicion in critical)

    # When the whole agent observes, they all count: the verdict shows what would have happened.
    counted = [name for name, terms in plan.checks.items() if not (terms.deep or terms.observes)]
    return [name for name in counted if name not in record.silences and holds(name)]


def end_maintenance(draft: Draft, by: str = AGENT) -> None:
    """The node stays pending until a full pass."""
    draft.record.maintenance = None
    draft.record.results.clear()
    draft.note(
        EventType.ACTION, "the maintenance is over; every quick check must now report", code="maintenance-end", by=by
    )


def _notice_boot(draft: Draft) -> None:
    record, boot_id = draft.record, draft.now.boot_id
    if not boot_id or boot_id == record.boot_id:
        return
    if record.boot_id:
        draft.note(EventType.ACTION, "the node has rebooted", code="boot")
        recovery.rebooted(draft)
        record.results.clear()
        record.earlier_spells = len(record.ended_spells)
        record.pending, record.rebooted = True, draft.now.time - timedelta(seconds=draft.now.uptime)
    record.boot_id, record.epoch = boot_id, None


def _notice_clock(draft: Draft) -> None:
    """When the wall clock is set, what blame rests on goes with it, so that a fault overlaps the same jobs as before.

    Repairs keep their times, as do earlier boots, whose clock may have been right.
    """
    record, now = draft.record, draft.now
    before, epoch = record.epoch, now.time - timedelta(seconds=now.clock)
    if before and abs(epoch - before) <= CLOCK_STEP:
        return
    record.epoch = epoch
    if not before or not now.boot_id:
        return
    step = epoch - before

    def moved(spell: Spell) -> Spell:
        since = spell.since + step
        if since > now.time + CLOCK_STEP:  # it began in an earlier boot, and this one began in the past
            since = min(since, spell.since)
        return replace(spell, since=since, until=spell.until and spell.until + step)

    earlier = record.earlier_spells
    record.spells = {name: moved(spell) for name, spell in record.spells.items()}
    record.ended_spells = (*record.ended_spells[:earlier], *map(moved, record.ended_spells[earlier:]))
    if record.rebooted:
        record.rebooted += step
    elif record.began:
        record.began += step


def _retire(draft: Draft) -> None:
    """A check that is gone takes its polled faults with it, but not hardware that awaits a remedy."""
    record, checks = draft.record, draft.plan.checks
    for name in {*record.results, *record.covers} - checks.keys():
        record.results.pop(name, None)
        record.covers.pop(name, None)
    for case in draft.cases():
        if case.fault.clears_on is ClearsOn.VERIFICATION:
            recovery.proceed(draft, case)
        elif case.fault.clears_on in (ClearsOn.PASSES, ClearsOn.RECOVERY) and case.fault.check not in checks:
            draft.drop(case)
            draft.tell(EventType.RETIRED, case.fault, f"the check {case.fault.check} is no longer configured")
        elif (
            case.fault.stops_work
            and case.fault.check in checks
            and checks[case.fault.check].severity is Severity.WARNING
        ):
            draft.put(milder := replace(case, fault=replace(case.fault, severity=Severity.WARNING)))
            draft.tell(EventType.CHANGED, milder.fault, f"the check {case.fault.check} now gives only warnings")


def _expire(draft: Draft) -> None:
    record, time = draft.record, draft.now.time
    for silence in [silence for silence in record.silences.values() if silence.until <= time]:
        del record.silences[silence.check]
        draft.note(EventType.ACTION, f"the silence of {silence.check} is over", check=silence.check, code="unsilence")
    if record.maintenance and record.maintenance.until <= time:
        end_maintenance(draft)
    for case in draft.cases():
        lasts = case.occurrence.lasts if case.occurrence and case.fault.severity is Severity.WARNING else 0
        if case.occurrence and lasts and (time - case.occurrence.time).total_seconds() >= lasts:
            recovery.close(draft, case, f"it has not happened again for {Duration(lasts)}")
    record.pasts = {name: past for name, past in record.pasts.items() if time - past.cleared < REPAIRS_WITHIN}
