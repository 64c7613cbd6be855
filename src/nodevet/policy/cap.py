"""The node's side of the hub's `max_out`: when it must ask before it goes out, and what the answer does."""

from msgspec.structs import replace

from nodevet.policy import lifecycle
from nodevet.policy.plan import Plan
from nodevet.policy.record import Cap, CapStage, Now, Record, RecordChange

ASK_FOR = 2.0  # seconds that a node waits for the hub's answer, before it goes out


def announce(record: Record, plan: Plan, now: Now, patience: float) -> RecordChange:
    """Notes whether the hub has a cap. A `patience` of 0 says that it has none."""
    draft = lifecycle.start_draft(record, plan, now)
    if not (patience and record.cap.patience):  # a node that is out stays so until the hub says otherwise
        draft.lift_cap("the hub has no max_out any more")
    draft.record.cap = replace(draft.record.cap, patience=patience)
    return draft.finish()


def keep_in(record: Record, plan: Plan, now: Now, reason: str) -> RecordChange:
    """Keeps the node in service, unless it has a fault by now that is never capped."""
    draft = lifecycle.start_draft(record, plan, now)
    cap, faults = draft.record.cap, draft.stopping_faults()
    if cap.patience and faults and all(fault.cappable for fault in faults):
        draft.record.cap = Cap(cap.patience, CapStage.CAPPED, reason)
        if cap.stage is not CapStage.CAPPED:
            draft.add_action(f"kept in service with {faults[0].code} of {faults[0].check}: {reason}", code="capped")
    return draft.finish()


def let_out(record: Record, plan: Plan, now: Now, why: str) -> RecordChange:
    """Lets the node's faults stop work."""
    draft = lifecycle.start_draft(record, plan, now)
    if draft.record.cap.keeps_in:
        draft.lift_cap(why)
    return draft.finish()
