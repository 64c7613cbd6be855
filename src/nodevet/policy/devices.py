"""Tracks which device is in which slot. A replacement is a repair, and a worn-out device keeps its fault."""

from msgspec.structs import asdict, replace

from nodevet.model import ClearsOn, Device, Finding, Outcome, Remedy, one_line
from nodevet.policy import recovery, suspicion
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import CLEARS_ON_REPAIR, options_of
from nodevet.policy.opening import MAX_FAULTS
from nodevet.policy.record import TrackedFault, key_of

MAX_CONDEMNED = 64  # devices that have left the node


def identify_device(draft: RecordDraft, check: str, finding: Finding) -> None:
    """Records the device that a finding names, whichever check it comes from."""
    record, subject = draft.record, finding.subject
    if not (device := finding.device):
        if finding.outcome is Outcome.SKIP and not draft.plan.checks[check].deep:  # a test skips what it can't load
            record.devices.pop(subject, None)
        return
    _store_device(draft, subject, device)
    if not device.uuid:
        return
    record.unseen_devices = tuple(each for each in record.unseen_devices if each != subject)
    for tracked in draft.faults():
        if tracked.subject == subject and tracked.uuid != device.uuid:
            _apply_replacement(draft, tracked, device.uuid)
        elif tracked.subject != subject and tracked.uuid == device.uuid and _is_worn_out(draft, tracked):
            _remember_bad_device(draft, tracked)
            draft.drop_fault(tracked, f"{device.uuid} has moved to {subject}, and the fault with it")
    for tracked in record.condemned.pop(device.uuid, ()):
        _reopen_in_slot(draft, tracked, subject)


def vacate_slot(draft: RecordDraft, subject: str, how: str) -> None:
    """Ends what the tests found in a slot whose device has its replacement in another. No test can pass there again."""
    for tracked in draft.faults():
        if tracked.subject == subject and _is_from_test(draft, tracked):
            if tracked.uuid and _is_worn_out(draft, tracked):
                _remember_bad_device(draft, tracked)
            draft.drop_fault(tracked, how)


def detach_from_unseen_device(draft: RecordDraft, check: str, finding: Finding) -> None:
    """Takes the UUID off a fault that is logged again before the first poll of a boot.

    Any device may be in the slot by now. That poll then says which one had the new error.
    """
    tracked = draft.record.faults.get(key_of(check, finding))
    if tracked and tracked.uuid and finding.subject in draft.record.unseen_devices:
        if _is_worn_out(draft, tracked):
            _remember_bad_device(draft, tracked)
        draft.put_fault(replace(tracked, uuid=""))


def _store_device(draft: RecordDraft, subject: str, device: Device) -> None:
    devices = draft.record.devices
    known = devices.get(subject)
    if known and device.uuid in (known.uuid, ""):  # what was read while it was healthy stays
        device = replace(
            known, **{name: value for name, value in asdict(device).items() if value not in (None, "", ())}
        )
    if known or len(devices) < MAX_FAULTS:
        devices[subject] = device


def _apply_replacement(draft: RecordDraft, tracked: TrackedFault, uuid: str) -> None:
    """Updates a fault whose slot holds another device than the one that had it."""
    if not tracked.uuid:  # the first device that is known in this slot is no replacement
        draft.put_fault(replace(tracked, uuid=uuid))
        return
    worn_out, clears_on = _is_worn_out(draft, tracked), draft.effect_of(tracked).fault.clears_on
    tested = _is_from_test(draft, tracked) or suspicion.asks_for_test(tracked)
    if clears_on in (*CLEARS_ON_REPAIR.values(), ClearsOn.VERIFICATION) or tracked.outlived_repairs or tested:
        if worn_out:
            _remember_bad_device(draft, tracked)
        how = f"{uuid} has replaced {tracked.uuid}"
        recovery.start_verification(draft, replace(tracked, uuid=uuid, repairs=()), how)
    elif not worn_out:  # else it stays open, as an operator's report does, and still names the bad device
        draft.put_fault(replace(tracked, uuid=uuid))


def _is_worn_out(draft: RecordDraft, tracked: TrackedFault) -> bool:
    """Whether the fault is in the device itself, and so follows it to any slot."""
    effect = draft.effect_of(tracked)
    worn_out = Remedy.REPLACE in (effect.fault.remedy, effect.finding.remedy) or tracked.outlived_repairs
    return (worn_out or _is_from_test(draft, tracked)) and not tracked.repaired


def _is_from_test(draft: RecordDraft, tracked: TrackedFault) -> bool:
    """Whether a test found the fault. No timer runs that test again, on this device or on the next."""
    return tracked.polled and any(options_of(draft.record, check).deep for check in tracked.findings)


def _remember_bad_device(draft: RecordDraft, tracked: TrackedFault) -> None:
    condemned = draft.record.condemned
    condemned[tracked.uuid] = (*condemned.get(tracked.uuid, ()), tracked)
    if len(condemned) > MAX_CONDEMNED:
        del condemned[next(iter(condemned))]


def _reopen_in_slot(draft: RecordDraft, tracked: TrackedFault, subject: str) -> None:
    findings = {}
    for check, stored in tracked.findings.items():
        message = stored.finding.message.partition(" (now in ")[0]
        message = f"{one_line(message, 300)} (now in {subject})" if subject != tracked.subject else message
        findings[check] = replace(stored, finding=replace(stored.finding, subject=subject, message=message))
    tracked = replace(tracked, subject=subject, findings=findings)
    if (there := draft.record.faults.get(tracked.key)) and not there.repaired:  # it has had the error here too
        tracked = replace(tracked, findings=findings | there.findings)
    draft.put_fault(tracked)
