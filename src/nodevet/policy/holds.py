"""Begins, changes and ends the holds of tests and repairs. `operator.maintain` does that for maintenance."""

from nodevet.model import Hold, HoldKind
from nodevet.policy import lifecycle
from nodevet.policy.plan import Plan
from nodevet.policy.record import Now, Record, RecordChange


def begin(record: Record, plan: Plan, now: Now, hold: Hold, quiet: bool = False) -> RecordChange:
    """Stores a new hold. A `quiet` one repeats an earlier try, and is no news for the history."""
    draft = lifecycle.start_draft(record, plan, now)
    draft.record.put_hold(hold)
    if not quiet:
        how = " that gives way to jobs" if hold.admits_jobs else ""
        what = ", ".join(hold.subjects) or "the node"
        message = f"{what} {'are' if hold.subjects[1:] else 'is'} held for a {hold.kind}{how}"
        draft.add_action(f"{message}: {hold.reason}" if hold.reason else message, code="hold", by=hold.by)
    return draft.finish()


def update(record: Record, plan: Plan, now: Now, hold: Hold) -> RecordChange:
    """Renews or changes a hold, with no event. One that has run out stays ended: jobs may have started since."""
    draft = lifecycle.start_draft(record, plan, now)
    if draft.record.find_hold(hold.kind):
        draft.record.put_hold(hold)
    return draft.finish()


def end(record: Record, plan: Plan, now: Now, kind: HoldKind, why: str = "", quiet: bool = False) -> RecordChange:
    """Ends the hold of that kind, if there is one."""
    draft = lifecycle.start_draft(record, plan, now)
    if quiet:
        draft.record.drop_hold(kind)
    elif hold := draft.record.find_hold(kind):
        lifecycle.end_hold(draft, hold, why)
    return draft.finish()
