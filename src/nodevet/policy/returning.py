"""Keeps out what is said to be mended, and what is new, until the checks and the tests have passed."""

from msgspec.structs import replace

from nodevet.errors import BadInput
from nodevet.model import AGENT, NEW_NODE, Finding, Outcome, Subject
from nodevet.policy import lifecycle, recovery
from nodevet.policy.operator import select_faults
from nodevet.policy.plan import Plan
from nodevet.policy.record import ClearedFault, Now, Record, RecordChange


def verify(record: Record, plan: Plan, now: Now, words: tuple[str, ...], by: str, reason: str = "") -> RecordChange:
    """Takes an operator's word that the faults which match were mended. Each stays until it has been verified."""
    draft = lifecycle.start_draft(record, plan, now)
    for tracked in select_faults([tracked for tracked, effect in draft.effects() if effect.counts], words):
        # As after a plain clear, the repair loop starts afresh, and a log's earlier lines open nothing.
        draft.record.attempts = tuple(each for each in draft.record.attempts if each.subject != tracked.subject)
        recovery.remember_cleared(draft, tracked, ClearedFault(now.time, by_operator=True))
        mended = replace(tracked, repairs=(), returns=0, by_order=True)
        recovery.start_verification(draft, mended, reason or "mended by an operator", by)
        if tracked.key not in draft.record.faults:
            raise BadInput(f"no check is configured that could verify {tracked.code}; clear it without --verify")
    return draft.finish()


def hold_new_node(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Keeps a node out until it has passed its tests, if it has any."""
    draft = lifecycle.start_draft(record, plan, now)
    finding = Finding(Subject.NODE, Outcome.FAIL, NEW_NODE, "the node is new, and has not passed its tests yet")
    recovery.require_tests(draft, finding)
    return draft.finish()


def release_new_node(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Undoes `hold_new_node`, for a node whose past has turned up."""
    draft = lifecycle.start_draft(record, plan, now)
    for tracked in draft.faults():
        if tracked.matches((AGENT, NEW_NODE)):
            draft.drop_fault(tracked, "the mirror shows that the node is not new")
    return draft.finish()


def give_up_on_broken_tests(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Stops waiting for the tests that can't tell, if nobody asked for them: they run because their tool was found."""
    draft = lifecycle.start_draft(record, plan, now)
    for tracked in draft.faults():
        unknown = {name for name, said in tracked.awaiting.items() if said.startswith(Outcome.UNKNOWN)}
        broken = (unknown & plan.unconfigured) - tracked.findings.keys()
        if broken and tracked.deep and not (tracked.by_order or tracked.code == NEW_NODE):
            awaiting = {name: said for name, said in tracked.awaiting.items() if name not in broken}
            how = f"the checks passed, but {' and '.join(sorted(broken))} could not test the node"
            recovery.advance_verification(draft, replace(tracked, awaiting=awaiting), how)
    return draft.finish()


def narrow_to_gpu_tests(record: Record, plan: Plan, now: Now) -> RecordChange:
    """Lets the faults of single devices return without the tests of the rest of the node, which is in service."""
    draft = lifecycle.start_draft(record, plan, now)
    for tracked in draft.faults():
        if tracked.repaired and recovery.is_of_one_device(draft.effect_of(tracked)):
            kept = {*tracked.findings, *plan.gpu_tests, *(name for name, each in plan.checks.items() if not each.deep)}
            awaiting = {name: said for name, said in tracked.awaiting.items() if name in kept}
            recovery.advance_verification(draft, replace(tracked, awaiting=awaiting))
    return draft.finish()
