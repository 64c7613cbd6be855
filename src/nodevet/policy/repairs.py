"""Which repair is due, and when to stop trying. Attempts are in the record, so a reboot doesn't forget them."""

from collections.abc import Collection
from datetime import timedelta

from nodevet.model import ClearsOn, EventType, Remedy, Subject, Verdict, stamp
from nodevet.policy import lifecycle, recovery
from nodevet.policy.opening import MAX_REPAIRS, REPAIRS_WITHIN
from nodevet.policy.plan import Plan
from nodevet.policy.record import Attempt, Now, Record, RecordChange

REBOOT_TAKES = timedelta(hours=1)  # before one that was asked for and never came may be asked for again


def due(record: Record, verdict: Verdict, now: Now, allowed: Collection[Remedy]) -> Attempt | str:
    """The attempt to make next; or why none is made, which is "" if nothing needs one."""
    faults = [fault for fault in verdict.faults if fault.stops_work]
    needy = [
        f
        for f in faults
        if f.remedy in (Remedy.RESET_GPU, Remedy.REBOOT) and f.clears_on in (ClearsOn.RESET, ClearsOn.REBOOT)
    ]
    if not needy:
        return ""
    if verdict.maintenance:
        return "none during maintenance"
    if held := next((fault for fault in faults if fault.clears_on is ClearsOn.OPERATOR), None):
        return f"none while an operator is needed: {held.message}"
    recent = [attempt for attempt in record.attempts if now.time - attempt.time < REPAIRS_WITHIN]
    first, why = needy[0], "a reboot is needed"
    if all(fault.remedy is Remedy.RESET_GPU for fault in needy):
        if Remedy.RESET_GPU not in allowed:
            return "repair.reset_gpu is off"
        for fault in needy:
            resets = sum(each.subject == fault.subject and each.remedy is Remedy.RESET_GPU for each in recent)
            if Subject.is_gpu(fault.subject) and resets < MAX_REPAIRS:
                return Attempt(now.time, now.boot_id, Remedy.RESET_GPU, fault.subject, fault.message)
        why = f"{first.subject} could not be reset"
    reboots = [attempt for attempt in recent if attempt.remedy is Remedy.REBOOT]
    if Remedy.REBOOT not in allowed:
        return f"{why}, and repair.reboot is off"
    if not now.boot_id:
        return f"{why}, but the boot id can't be read, so it would prove nothing"
    if reboots and reboots[-1].boot_id == now.boot_id and now.time - reboots[-1].time < REBOOT_TAKES:
        return f"a reboot was asked for at {stamp(reboots[-1].time)}"
    if len(reboots) >= MAX_REPAIRS:
        return f"{why}, but {len(reboots)} were tried in three days; an operator must look"
    return Attempt(now.time, now.boot_id, Remedy.REBOOT, first.subject, first.message)


def reboot_ahead(record: Record, verdict: Verdict, now: Now, allowed: Collection[Remedy]) -> bool:
    """Whether a reboot is the next repair, or has been asked for."""
    if isinstance(step := due(record, verdict, now, allowed), Attempt):
        return step.remedy is Remedy.REBOOT
    return bool(step) and any(a.remedy is Remedy.REBOOT and a.boot_id == now.boot_id for a in record.attempts[-1:])


def begin(record: Record, plan: Plan, now: Now, attempt: Attempt) -> RecordChange:
    draft = lifecycle.start_draft(record, plan, now)
    # Not pruned by age, which a wrong clock at boot would get wrong.
    draft.record.attempts = (*record.attempts[-63:], attempt)
    doing = "rebooting" if attempt.remedy is Remedy.REBOOT else f"resetting {attempt.subject}"
    draft.add_event(
        EventType.ACTION, f"{doing}: {attempt.reason}", code="repair", subject=attempt.subject, remedy=attempt.remedy
    )
    return draft.finish()


def finish(record: Record, plan: Plan, now: Now, attempt: Attempt, problem: str) -> RecordChange:
    """Our own reset command's success is proof of a reset. Only a new boot id proves a reboot."""
    draft = lifecycle.start_draft(record, plan, now)
    if problem:
        draft.add_event(EventType.ACTION, problem, code="repair-failed", subject=attempt.subject, remedy=attempt.remedy)
    elif attempt.remedy is Remedy.RESET_GPU:
        recovery.apply_reset(draft, attempt.subject)
    return draft.finish()


def restore(record: Record, plan: Plan, now: Now, mirrored: Record) -> RecordChange:
    """Takes back what a mirror kept. What has happened since the boot comes first."""
    draft, (old, events) = lifecycle.start_draft(record, plan, now), lifecycle.advance(mirrored, plan, now)
    for name in ("faults", "cleared", "condemned", "removed_checks", "renamed", "devices", "covers", "silences"):
        setattr(draft.record, name, getattr(old, name) | getattr(draft.record, name))
    draft.record.unseen_devices = tuple(subject for subject in old.unseen_devices if subject not in record.devices)
    draft.record.attempts = (*old.attempts, *record.attempts)
    if old.maintenance and not record.maintenance:
        draft.record.maintenance, draft.record.pending = old.maintenance, True
    draft.add_event(EventType.ACTION, f"restored {len(mirrored.faults)} faults from the mirror", code="restored")
    draft.events += [event for event in events if event.check]
    return draft.finish()
