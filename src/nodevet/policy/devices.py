"""Which device is in which slot. Another device in a slot is a repair, and a condemned device keeps its fault."""

from msgspec.structs import asdict, replace

from nodevet.model import ClearsOn, Device, Finding, Outcome, Remedy, one_line
from nodevet.policy import recovery
from nodevet.policy.draft import RecordDraft
from nodevet.policy.effect import CLEARS_ON_REPAIR, Effect
from nodevet.policy.opening import MAX_FAULTS
from nodevet.policy.record import TrackedFault, key_of

MAX_CONDEMNED = 64  # devices that have left the node


def identify_device(draft: RecordDraft, finding: Finding) -> None:
    """Takes note of the device that a finding names, whichever check it comes from."""
    record, subject = draft.record, finding.subject
    if not (device := finding.device):
        if finding.outcome is Outcome.SKIP:
            record.devices.pop(subject, None)
        return
    _store_device(draft, subject, device)
    if not device.uuid:
        return
    record.unseen_devices = tuple(each for each in record.unseen_devices if each != subject)
    for tracked in draft.faults():
        if tracked.subject == subject and tracked.uuid != device.uuid:
            _apply_replacement(draft, tracked, device.uuid)
        elif (
            tracked.subject != subject
            and tracked.uuid == device.uuid
            and _is_in_hardware(tracked, draft.effect_of(tracked))
        ):
            _remember_bad_device(draft, tracked)
            draft.drop_fault(tracked, f"{device.uuid} has moved to {subject}, and the fault with it")
    for tracked in record.condemned.pop(device.uuid, ()):
        _reopen_in_slot(draft, tracked, subject)


def detach_from_unseen_device(draft: RecordDraft, check: str, finding: Finding) -> None:
    """Before the first poll of a boot, any device may be in the slot. That poll then says whose the new error is."""
    tracked = draft.record.faults.get(key_of(check, finding))
    if tracked and tracked.uuid and finding.subject in draft.record.unseen_devices:
        if _is_in_hardware(tracked, draft.effect_of(tracked)):
            _remember_bad_device(draft, tracked)
        draft.put_fault(replace(tracked, uuid=""))


def _store_device(draft: RecordDraft, subject: str, device: Device) -> None:
    devices = draft.record.devices
    known = devices.get(subject)
    if known and device.uuid in (known.uuid, ""):  # what was read while it was healthy stays
        device = replace(known, **{name: value for name, value in asdict(device).items() if value not in (None, "")})
    if known or len(devices) < MAX_FAULTS:
        devices[subject] = device


def _apply_replacement(draft: RecordDraft, tracked: TrackedFault, uuid: str) -> None:
    effect, replaced = draft.effect_of(tracked), bool(tracked.uuid)
    condemns = replaced and _is_in_hardware(tracked, effect)
    mended = effect.fault.clears_on in (*CLEARS_ON_REPAIR.values(), ClearsOn.VERIFICATION) or tracked.outlived_repairs
    if replaced and mended:
        if condemns:
            _remember_bad_device(draft, tracked)
        recovery.start_verification(
            draft, replace(tracked, uuid=uuid, repairs=()), f"{uuid} has replaced {tracked.uuid}"
        )
    elif not condemns:  # else it stays open, as an operator's report does, and still names the bad device
        draft.put_fault(replace(tracked, uuid=uuid))


def _is_in_hardware(tracked: TrackedFault, effect: Effect) -> bool:
    """Whether the fault is in the device itself, wherever that is put."""
    worn_out = Remedy.REPLACE in (effect.fault.remedy, effect.finding.remedy) or tracked.outlived_repairs
    return worn_out and not tracked.repaired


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
