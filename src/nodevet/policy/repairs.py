"""Decides which repair is due, and when to stop trying. Attempts are in the record, so they outlast a reboot."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from msgspec.structs import replace

from nodevet.model import ClearsOn, HoldKind, Refused, Remedy, Subject, Verdict, format_utc
from nodevet.policy import lifecycle, recovery
from nodevet.policy.opening import MAX_REPAIRS, REPAIRS_WITHIN
from nodevet.policy.plan import Plan
from nodevet.policy.record import AttemptStage, Now, Record, RecordChange, RepairAttempt

REBOOT_TAKES = timedelta(hours=1)  # before one that was asked for and never came may be asked for again
_RESTORED = (
    "faults",
    "cleared",
    "condemned",
    "removed_checks",
    "renamed",
    "devices",
    "covers",
    "silences",
    "parts",
    "last_tested",
)


class GivenUp(Refused, frozen=True):
    """No repair is left that is allowed, so waiting is of no use."""


def next_repair(
    record: Record, verdict: Verdict, now: Now, allowed: Collection[Remedy], postponed: Sequence[str] = ()
) -> RepairAttempt | Refused | None:
    """The attempt to make next, or why none may be made. None if no fault needs a reset or a reboot.

    The `postponed` subjects are reset after the others, in that order.
    """
    faults = [fault for fault in verdict.faults if fault.stops_work]
    unrepaired = [fault for fault in faults if fault.clears_on in (ClearsOn.RESET, ClearsOn.REBOOT)]
    needing_repair = [fault for fault in unrepaired if fault.remedy in (Remedy.RESET_GPU, Remedy.REBOOT)]
    if not needing_repair:
        return None
    if verdict.maintenance:
        return Refused("none during maintenance")
    if held := next((fault for fault in faults if fault.clears_on is ClearsOn.OPERATOR), None):
        return Refused(f"none while an operator is needed: {held.message}")
    recent = [attempt for attempt in record.attempts if now.time - attempt.time < REPAIRS_WITHIN]
    first, why = needing_repair[0], "a reboot is needed"
    if all(fault.remedy is Remedy.RESET_GPU for fault in needing_repair):
        if Remedy.RESET_GPU not in allowed:
            return GivenUp("repair.reset_gpu is off")
        places = {subject: place for place, subject in enumerate(postponed)}
        for fault in sorted(needing_repair, key=lambda fault: places.get(fault.subject, -1)):
            resets = sum(each.subject == fault.subject and _was_reset(each, now) for each in recent)
            if Subject.abilities(fault.subject).resettable and resets < MAX_REPAIRS:
                return RepairAttempt(now.time, now.boot_id, Remedy.RESET_GPU, fault.subject, fault.message)
        why = f"{first.subject} could not be reset"
    reboots = [attempt for attempt in recent if attempt.remedy is Remedy.REBOOT]
    if Remedy.REBOOT not in allowed:
        return GivenUp(f"{why}, and repair.reboot is off")
    if not now.boot_id:
        return GivenUp(f"{why}, but the boot id can't be read, so it would prove nothing")
    if reboots and reboots[-1].boot_id == now.boot_id and now.time - reboots[-1].time < REBOOT_TAKES:
        return Refused(f"a reboot was asked for at {format_utc(reboots[-1].time)}")
    if len(reboots) >= MAX_REPAIRS:
        return GivenUp(f"{why}, but {len(reboots)} were tried in three days; an operator must look")
    return RepairAttempt(now.time, now.boot_id, Remedy.REBOOT, first.subject, first.message)


def _was_reset(attempt: RepairAttempt, now: Now) -> bool:
    """Whether a reset is known to have reached the device. One that took the node down with it did."""
    crashed = attempt.stage is AttemptStage.BEGUN and attempt.boot_id != now.boot_id
    return attempt.remedy is Remedy.RESET_GPU and (attempt.stage is AttemptStage.ENDED or crashed)


def reboot_ahead(record: Record, verdict: Verdict, now: Now, allowed: Collection[Remedy]) -> bool:
    """Whether a reboot is the next repair, or has been asked for."""
    if isinstance(step := next_repair(record, verdict, now, allowed), RepairAttempt):
        return step.remedy is Remedy.REBOOT
    asked = any(last.remedy is Remedy.REBOOT and last.boot_id == now.boot_id for last in record.attempts[-1:])
    return asked and step is not None


def awaits_reboot(record: Record, verdict: Verdict, now: Now) -> bool:
    """Whether a reboot has been asked for in this boot, may still come, and is still needed."""
    asked = [last for last in record.attempts[-1:] if last.remedy is Remedy.REBOOT and last.boot_id == now.boot_id]
    needed = any(fault.stops_work and fault.remedy in (Remedy.RESET_GPU, Remedy.REBOOT) for fault in verdict.faults)
    return needed and any(now.time - last.time < REBOOT_TAKES for last in asked)


def begin(record: Record, plan: Plan, now: Now, attempt: RepairAttempt, again: bool = False) -> RecordChange:
    """Records an attempt, before it is made. One that is tried `again` after a refusal is no news for the history."""
    draft = lifecycle.start_draft(record, plan, now)
    # Not pruned by age, which a wrong clock at boot would get wrong.
    draft.record.attempts = (*record.attempts[-63:], replace(attempt, stage=AttemptStage.BEGUN))
    doing = "rebooting" if attempt.remedy is Remedy.REBOOT else f"resetting {attempt.subject}"
    if not again:
        draft.add_action(f"{doing}: {attempt.reason}", code="repair", subject=attempt.subject, remedy=attempt.remedy)
    return draft.finish()


def finish(record: Record, plan: Plan, now: Now, attempt: RepairAttempt, problem: str | None) -> RecordChange:
    """Records how an attempt ended. Our own reset command's success proves a reset; only a new boot id a reboot."""
    draft = lifecycle.start_draft(record, plan, now)
    begun, ended = replace(attempt, stage=AttemptStage.BEGUN), replace(attempt, stage=AttemptStage.ENDED)
    draft.record.attempts = tuple(ended if each == begun else each for each in record.attempts)
    if problem:
        draft.add_action(problem, code="repair-failed", subject=attempt.subject, remedy=attempt.remedy)
    elif attempt.remedy is Remedy.RESET_GPU:
        recovery.apply_reset(draft, attempt.subject)
    return draft.finish()


def cancel(record: Record, plan: Plan, now: Now, attempt: RepairAttempt, reason: str | None) -> RecordChange:
    """Forgets an attempt that was refused, or never began. It says nothing of the device, so it leads to no reboot."""
    draft = lifecycle.start_draft(record, plan, now)
    begun = replace(attempt, stage=AttemptStage.BEGUN)
    draft.record.attempts = tuple(each for each in record.attempts if each != begun)
    if reason:
        draft.add_action(reason, code="repair-refused", subject=attempt.subject, remedy=attempt.remedy)
    return draft.finish()


def restore(record: Record, plan: Plan, now: Now, mirrored: Record) -> RecordChange:
    """Takes back what a mirror kept. What has happened since the boot comes first."""
    draft = lifecycle.start_draft(record, plan, now)
    old, events = lifecycle.advance(mirrored, plan, now)
    for name in _RESTORED:
        setattr(draft.record, name, getattr(old, name) | getattr(draft.record, name))
    silences = {silence.key: silence for silence in (*old.fault_silences, *draft.record.fault_silences)}
    draft.record.fault_silences = tuple(silences.values())
    draft.record.unseen_devices = tuple(subject for subject in old.unseen_devices if subject not in record.devices)
    draft.record.attempts = (*old.attempts, *record.attempts)
    draft.record.cap = record.cap if record.cap.patience else old.cap
    if (maintenance := old.find_hold(HoldKind.MAINTENANCE)) and not record.maintenance:
        draft.record.put_hold(maintenance)
        draft.record.pending = True
    draft.add_action(f"restored {len(mirrored.faults)} faults from the mirror", code="restored")
    draft.events += [event for event in events if event.check]
    return draft.finish()
