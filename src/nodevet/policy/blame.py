"""Whether the node or the job was at fault. It rests on the spans of time in which faults stopped work."""

from collections.abc import Collection
from datetime import datetime

from nodevet.model import Blame, Culprit, Outcome, Scope, Verdict, stamp
from nodevet.policy.plan import Plan
from nodevet.policy.record import MAX_SPELLS, Record
from nodevet.policy.verdict import subjects_of


def blame(
    record: Record,
    plan: Plan,
    verdict: Verdict,
    since: datetime,
    until: datetime | None,
    gpus: Collection[str] | None,
) -> Blame:
    """`until` is None for a job that has just ended, for which what the checks can't tell now matters too."""
    subjects = subjects_of(verdict, gpus)
    if subjects is None and plan.confined and any(gpu.index is not None for gpu in verdict.gpus):
        subjects = {gpu.subject for gpu in verdict.gpus}
    in_this_boot = record.rebooted and since >= record.rebooted  # an earlier boot's clock may have been ahead
    overlapping = [
        spell
        for spell in (*record.ended_spells[record.earlier_spells if in_this_boot else 0 :], *record.spells.values())
        if (not spell.until or spell.until > since) and (not until or spell.since <= until)
        if spell.scope is Scope.NODE or subjects is None or spell.subject in subjects
    ]
    overlapping.sort(key=lambda spell: (spell.shared, spell.secondary, spell.since))
    if overlapping:
        first = overlapping[0]
        remarks = [
            f"since {first.since:%H:%M:%SZ}",
            first.until and f"until {first.until:%H:%M:%SZ}",
            first.shared and "shared with other nodes",
        ]
        reason = f"{first.check}: {first.message} ({', '.join(remark for remark in remarks if remark)})"
        culprit = Culprit.SHARED if first.shared else Culprit.NODE
        return Blame(node=verdict.node, culprit=culprit, reason=reason, faults=tuple(overlapping))
    if doubt := _find_doubt(record, plan, since, until):
        return Blame(node=verdict.node, culprit=Culprit.UNKNOWN, reason=doubt)
    return Blame(node=verdict.node, culprit=Culprit.JOB, reason=f"no critical fault of {verdict.node} overlapped it")


def _find_doubt(record: Record, plan: Plan, since: datetime, until: datetime | None) -> str:
    full = len(record.ended_spells) == MAX_SPELLS
    known = record.ended_spells[0].until if full else record.began
    if known and record.rebooted and (record.earlier_spells or not full):
        known = min(known, record.rebooted)
    if known and since < known:
        return f"the agent's record begins at {stamp(known)}"
    if record.rebooted and since < record.rebooted <= (until or record.rebooted):
        return f"the node rebooted at {stamp(record.rebooted)}"
    if until:
        return ""
    if record.maintenance:
        return "the node is in maintenance, and no check runs"
    for tracked in record.faults.values():
        for name, stored in tracked.findings.items():
            if stored.waiting_since is not None and not (plan.observes(name) or name in record.silences):
                return f"{name} fails, but not for long enough to count: {stored.finding.message}"
    for name, result in record.results.items():
        unsure = result.summary.outcome in (Outcome.UNKNOWN, Outcome.FAIL) and not plan.checks[name].deep
        opened = any(name in tracked.findings for tracked in record.faults.values())
        if unsure and not (opened or plan.observes(name) or name in record.silences):
            how = (
                "cannot tell"
                if result.summary.outcome is Outcome.UNKNOWN
                else "fails, but not for long enough to count"
            )
            return f"{name} {how}: {result.summary.message}"
    return ""
