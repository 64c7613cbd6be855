"""Applies the passing of time, a boot and a new configuration to the record."""

from datetime import timedelta

from msgspec.structs import replace

from nodevet.config import Duration
from nodevet.model import AGENT, Finding, Hold, HoldKind, Outcome
from nodevet.policy import configuration, gaps, occurrences, recovery
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import effect_by_check, is_ignored, lifetime
from nodevet.policy.opening import REPAIRS_WITHIN
from nodevet.policy.plan import Plan
from nodevet.policy.record import Now, Record, RecordChange, StoredFinding, StoredSpell

CLOCK_STEP = timedelta(seconds=2)  # less may be a stall between reading the two clocks


def advance(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Brings the record up to date with the clock and the plan."""
    return start_draft(record, plan, now).finish()


def resume(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Like `advance`, for an agent that has just started."""
    return advance(gaps.with_absence(record, now), plan, now)


def start_draft(record: Record, plan: Plan, now: Now) -> RecordDraft:
    """A draft that is up to date with the clock and the plan. Every policy function begins with one."""
    draft = RecordDraft(record, plan, now)
    configuration.apply_plan(draft)
    _apply_boot(draft)
    _apply_clock_step(draft)
    if record.began and record.watched_until is None:  # 0.1.0 kept no gaps, nor the faults that it only observed
        gaps.add_forgotten(draft.record, now.time, now.boot_id)
    _expire(draft)
    occurrences.count_lasting_failures(draft)
    end_pending_if_ready(draft)
    return draft


def end_pending_if_ready(draft: RecordDraft) -> None:
    if draft.record.pending and not draft.record.maintenance and not pending_checks(draft.record, draft.plan):
        draft.record.pending = False
        draft.add_action("every quick check has reported", code="first-pass")


def pending_checks(record: Record, plan: Plan) -> list[str]:
    """The quick checks that have not reported since the boot, or that fail but don't count yet."""

    def is_silenced(name: str, subject: str) -> bool:
        # A failure has no code in the record until it opens a fault.
        opened = [each.finding for each in record.findings_of(name) if each.finding.subject == subject]
        return all(record.is_silenced(name, finding) for finding in opened or [Finding(subject, Outcome.FAIL)])

    def is_pending(name: str) -> bool:
        if name not in record.results:
            return True
        options = plan.checks[name]
        failures = [streak for streak in record.results[name].streaks if streak.outcome is Outcome.FAIL]
        failures = [streak for streak in failures if not is_silenced(name, streak.subject)]
        if not failures or not options.can_be_critical:
            return False
        opened = record.findings_of(name)
        if record.cap.keeps_in and {streak.subject for streak in failures} <= {s.finding.subject for s in opened}:
            return False  # it failed before the boot too, and the hub keeps the node in all the same
        # `fail_for` rides out a failover; it must not let work onto a node whose mount never came up.
        waited_out = plan.boot_grace and options.fail_for and all(is_ignored(s.finding, options) for s in opened)
        return any(streak.excused or streak.tries < options.fail_after or waited_out for streak in failures)

    # When the whole agent observes, they all count: the verdict shows what would have happened.
    counted = [name for name, options in plan.checks.items() if not (options.deep or options.observes)]
    return [name for name in counted if name not in record.silences and is_pending(name)]


def end_maintenance(draft: RecordDraft, by: str = AGENT) -> None:
    """Ends the maintenance. The node stays pending until every quick check has reported."""
    assert draft.record.maintenance
    draft.record.maintenance_ended = min(draft.record.maintenance.until, draft.now.time)
    draft.record.drop_hold(HoldKind.MAINTENANCE)
    draft.record.results.clear()
    draft.add_action("the maintenance is over; every quick check must now report", code="maintenance-end", by=by)


def end_hold(draft: RecordDraft, hold: Hold, why: str = "") -> None:
    """Ends a test's or a repair's hold. The quick checks went on under it, so the node need not wait for them."""
    draft.record.drop_hold(hold.kind)
    draft.add_action(f"the hold for a {hold.kind} is over{why and ': '}{why}", code="hold-end")


def _apply_boot(draft: RecordDraft) -> None:
    record, boot_id = draft.record, draft.now.boot_id
    if not boot_id or boot_id == record.boot_id:
        return
    if record.boot_id:
        draft.add_action("the node has rebooted", code="boot")
        if hold := record.work_hold:
            end_hold(draft, hold, "the node has rebooted")
        gaps.add_reboot(record, draft.now)
        recovery.apply_reboot(draft)
        record.results.clear()
        record.earlier_spells = len(record.ended_spells)
        record.unseen_devices = tuple(record.devices)
        record.pending = True
        record.rebooted = draft.now.time - timedelta(seconds=draft.now.uptime)
    record.boot_id = boot_id
    record.epoch = None


def _apply_clock_step(draft: RecordDraft) -> None:
    """Moves the times of this boot's faults when the wall clock is set.

    They then overlap the same jobs, and expire no sooner. Repairs keep their times, as do earlier boots, whose clock
    may have been right.
    """
    record, now = draft.record, draft.now
    before, epoch = record.epoch, now.time - timedelta(seconds=now.clock)
    if before and abs(epoch - before) <= CLOCK_STEP:
        return
    record.epoch = epoch
    if not before or not now.boot_id:
        return
    step = epoch - before

    def moved(spell: StoredSpell) -> StoredSpell:
        since = spell.since + step
        if since > now.time + CLOCK_STEP:  # it began in an earlier boot, and this one began in the past
            since = min(since, spell.since)
        return replace(spell, since=since, until=spell.until and spell.until + step)

    def moved_finding(stored: StoredFinding) -> StoredFinding:
        finding, since = stored.finding, stored.since
        if occurrence := finding.occurrence:
            finding = replace(finding, occurrence=replace(occurrence, time=occurrence.time + step))
        if since >= before - CLOCK_STEP:
            since = (since + step).replace(microsecond=0)
        return replace(stored, finding=finding, since=since)

    for name, tracked in record.faults.items():
        if tracked.boot_id == now.boot_id:
            findings = {check: moved_finding(stored) for check, stored in tracked.findings.items()}
            record.faults[name] = replace(tracked, findings=findings)
    earlier = record.earlier_spells
    record.spells = {name: moved(spell) for name, spell in record.spells.items()}
    record.ended_spells = (*record.ended_spells[:earlier], *map(moved, record.ended_spells[earlier:]))
    gaps.move_gaps(record, now.boot_id, step)
    if hold := record.work_hold:  # its end is a lease, and no time of day
        record.put_hold(replace(hold, until=hold.until + step))
    if record.rebooted:
        record.rebooted += step
    elif record.began:
        record.began += step


def _expire(draft: RecordDraft) -> None:
    record, time = draft.record, draft.now.time
    for silence in [silence for silence in record.all_silences if silence.until <= time]:
        record.drop_silence(silence)
        draft.add_action(f"the silence of {silence.what} is over", check=silence.check, code="unsilence")
    if record.maintenance and record.maintenance.until <= time:
        end_maintenance(draft)
    if (hold := record.work_hold) and hold.until <= time:
        end_hold(draft, hold, "it was not renewed")
    for tracked in draft.faults():
        findings = [effect_by_check(record, draft.plan, tracked, check).finding for check in tracked.findings]
        if all(f.occurrence and 0 < lifetime(f) <= (time - f.occurrence.time).total_seconds() for f in findings):
            recovery.close_fault(draft, tracked, f"it has not happened again for {Duration(lifetime(findings[0]))}")
    record.cleared = {
        name: past
        for name, past in record.cleared.items()
        if time - past.cleared < REPAIRS_WITHIN or (past.moment and past.moment.boot_id == record.boot_id)
    }
