"""Decides whether the node or the job was at fault, from the spells of faults and the gaps in what was seen."""

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

from nodevet.model import AGENT, Blame, Culprit, Mode, Outcome, Scope, Spell, Subject, Verdict, format_utc
from nodevet.policy.admission import affects, subjects_of
from nodevet.policy.effect import is_ignored, options_of
from nodevet.policy.plan import Plan
from nodevet.policy.record import Gap, GapCause, Record, SpellKind, StoredSpell

# The longest usual timeout of a collective. A job that outlives a fault by more has not died of it.
LONGEST_DELAY = timedelta(minutes=35)
LAST_MOMENTS = timedelta(minutes=2)  # a fault that takes the node down may end a job before any check counts it
CLOCK_SKEW = timedelta(minutes=1)  # of a scheduler, whose times are by another machine
REBOOT = "reboot"  # the code of its spell
_BLAMED = (SpellKind.CRITICAL, SpellKind.MOMENT)
_DOUBTS = {
    SpellKind.SILENCED: "a silenced fault overlapped it",
    SpellKind.LOWERED: "a fault that is set to be a warning overlapped it",
    SpellKind.SUSPECT: "an error that can end a job overlapped it",
}


def blame(
    record: Record,
    plan: Plan,
    verdict: Verdict,
    since: datetime,
    until: datetime | None,
    gpus: Collection[str] | None,
    now: datetime,
) -> Blame:
    """Whose fault it was that a job failed, which ran from `since` to `until` on these GPUs.

    `until` is None for a job that has just ended. Then a check that can't tell now is a reason for doubt too.
    """
    if since - now > CLOCK_SKEW:  # as with a wrong time zone
        reason = f"the job's start is still to come: by the node's clock it is {format_utc(now)}"
        return Blame(node=verdict.node, culprit=Culprit.UNKNOWN, reason=reason)
    end = min(until or now, now)
    recent = end - LONGEST_DELAY if end - since > LONGEST_DELAY else min(since, end)
    overlapping = _find_overlapping(record, since, until, job_subjects(plan, verdict, gpus))
    spells = [spell for spell in overlapping if not spell.until or spell.until >= recent]
    earlier = [spell for spell in overlapping if spell.kind is not SpellKind.MILD and spell not in spells]
    mention = _mention(max(earlier, key=lambda spell: spell.until or end), len(earlier)) if earlier else ""

    def answer(culprit: Culprit, *parts: str, faults: tuple[Spell, ...] = ()) -> Blame:
        reason, nodes = "; ".join(filter(None, (*parts, mention))), (verdict.node,) if culprit is Culprit.NODE else ()
        return Blame(node=verdict.node, culprit=culprit, reason=reason, faults=faults, nodes=nodes)

    if faults := tuple(_published(record, plan, spell) for spell in spells if spell.kind in _BLAMED):
        return answer(Culprit.SHARED if faults[0].shared else Culprit.NODE, describe(faults[0]), faults=faults)
    if suspect := next((spell for spell in spells if spell.kind in _DOUBTS), None):
        return answer(Culprit.UNKNOWN, f"{_DOUBTS[suspect.kind]}: {describe(suspect)}")
    if doubt := _find_gap(record, since, until, recent) or (not until and _find_present_doubt(record, plan)):
        return answer(Culprit.UNKNOWN, doubt)
    if spells:
        return answer(Culprit.JOB, f"only a warning overlapped it: {describe(spells[0])}")
    what = "its last 35 minutes" if earlier else "it"
    return answer(Culprit.JOB, f"no critical fault of {verdict.node} overlapped {what}")


def job_subjects(plan: Plan, verdict: Verdict, gpus: Collection[str] | None) -> set[str] | None:
    """The subjects of the job's devices. None means all."""
    subjects = subjects_of(verdict, gpus)
    if subjects is None and plan.confined and any(gpu.index is not None for gpu in verdict.gpus):
        return {gpu.subject for gpu in verdict.gpus}
    return subjects


def find_moments(record: Record, plan: Plan) -> list[Spell]:
    """This boot's errors that are blamed although they open no fault."""
    spells = record.ended_spells[record.earlier_spells :]
    return [_published(record, plan, spell) for spell in spells if spell.kind is SpellKind.MOMENT]


def _published(record: Record, plan: Plan, spell: StoredSpell) -> Spell:
    """The spell as an answer shows it. Whether it is only observed goes by today's configuration."""
    check = spell.check if spell.check in record.checks else record.renamed.get(spell.check, spell.check)
    observed = Mode.OBSERVE in (plan.mode, options_of(record, check).mode)
    fields = {name: getattr(spell, name) for name in Spell.__struct_fields__ if name != "observed"}
    return Spell(**fields, observed=observed)


def describe(spell: Spell) -> str:
    """Guards tell a shared fault by the last remark, so its words must stay."""
    since, until = f"{spell.since:%H:%M:%SZ}", spell.until and f"{spell.until:%H:%M:%SZ}"
    when = f"at {since}" if since == until else f"since {since}, until {until}" if until else f"since {since}"
    return f"{spell.check}: {spell.message} ({when}{', shared with other nodes' if spell.shared else ''})"


def is_reboot(spell: Spell) -> bool:
    return (spell.check, spell.code) == (AGENT, REBOOT)


def _mention(latest: Spell, count: int) -> str:
    """It leaves out the remarks of `describe`, which would make a guard take the blamed fault for a shared one."""
    what = "a fault" if count == 1 else f"the last of {count} faults"
    ended = format_utc(latest.until or latest.since)
    return f"{what} ended at {ended}, too long before the job did to be blamed: {latest.check}: {latest.message}"


def _is_of_earlier_boot(record: Record, since: datetime) -> bool:
    """Whether the job may have begun before this boot. If not, earlier boots don't count: their clock may be ahead."""
    seen = next((gap.until for gap in reversed(record.gaps) if gap.cause is GapCause.REBOOT), record.rebooted)
    return bool(seen and since < seen)


def _find_overlapping(
    record: Record, since: datetime, until: datetime | None, subjects: Collection[str] | None
) -> list[StoredSpell]:
    """The spells that overlap the job and concern its devices, with the likeliest cause first."""
    if _is_of_earlier_boot(record, since):
        ended = (*record.ended_spells, *_reboots_after(record, since))
    else:
        ended = record.ended_spells[record.earlier_spells :]
    found = [
        spell
        for spell in (*ended, *record.spells.values())
        if (not spell.until or spell.until > since) and (not until or spell.since <= until)
        if affects(spell, subjects)
    ]
    return sorted(found, key=lambda spell: (spell.shared, spell.secondary, spell.since))


def _reboots_after(record: Record, since: datetime) -> Iterator[StoredSpell]:
    """A spell for each reboot that a job which began then can have died of."""
    for gap in record.gaps:
        # After a clean stop, a job may be what woke the node. A boot before the last sign shows a wrong clock.
        if gap.booted and gap.booted >= gap.since and not (gap.stopped and since > gap.since):
            yield StoredSpell(
                check=AGENT,
                subject=Subject.NODE,
                code=REBOOT,
                scope=Scope.NODE,
                message="the node rebooted",
                since=gap.booted,
                until=gap.booted,
            )


def _find_gap(record: Record, since: datetime, until: datetime | None, recent: datetime) -> str | None:
    """Why a fault that ended the job could have gone unseen."""
    began = min(record.began, record.rebooted) if record.began and record.rebooted else record.began
    if began and since < began:
        return f"the agent's record begins at {format_utc(began)}"
    earlier = _is_of_earlier_boot(record, since)
    for gap in (*record.open_gaps.values(), *reversed(record.gaps)):
        if gap.cause is GapCause.CHECK_UNKNOWN and not until:
            continue  # the fresh run has said more
        # What a check missed in the middle of a job, it finds later if it lasts.
        start = {GapCause.REBOOT: since, GapCause.CHECK_UNKNOWN: until or since}.get(gap.cause, recent)
        counts = earlier or not record.rebooted or gap.boot_id == record.boot_id
        margin = LAST_MOMENTS if gap.cause is GapCause.REBOOT else timedelta()
        if counts and (not gap.until or gap.until > start) and (not until or gap.since - until <= margin):
            return _describe_gap(gap)
    if record.rebooted and since < record.rebooted <= (until or record.rebooted):
        return f"the node rebooted at {format_utc(record.rebooted)}"
    return None


def _describe_gap(gap: Gap) -> str:
    since, until = format_utc(gap.since), format_utc(gap.until) if gap.until else "now"
    match gap.cause:
        case GapCause.REBOOT:
            booted = format_utc(gap.booted or gap.since)
            return f"the node rebooted at {booted}, and the agent's last sign of life before that is from {since}"
        case GapCause.AGENT_AWAY:
            return f"no agent is known to have watched from {since} until {until}"
        case GapCause.MAINTENANCE:
            return f"the node was in maintenance from {since} until {until}, and most checks did not run"
        case GapCause.CHECK_UNKNOWN:
            return f"{gap.check} could not tell from {since} until {until}"
        case GapCause.FORGOTTEN:
            return f"the agent's record is complete only from {until}"


def _find_present_doubt(record: Record, plan: Plan) -> str | None:
    """Which check can't clear the node now."""
    too_brief = "fails, but not for long enough to count"
    for tracked in record.faults.values():
        for name, stored in tracked.findings.items():
            waits = stored.waiting_since is not None and not record.is_silenced(name, stored.finding)
            if waits and not is_ignored(stored.finding, options_of(record, name)):
                return f"{name} {too_brief}: {stored.finding.message}"
    for name, result in record.results.items():
        how = {Outcome.UNKNOWN: "cannot tell", Outcome.FAIL: too_brief}.get(result.summary.outcome)
        opened = any(not is_ignored(each.finding, plan.checks[name]) for each in record.findings_of(name))
        if how and not (name in record.silences or plan.checks[name].deep or opened):
            return f"{name} {how}: {result.summary.message}"
    return None
