"""Notices that a part was replaced, records both serial numbers, and has the node tested before it takes work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nodevet.model import AGENT, NEW_NODE, PART_REPLACED, Finding, Outcome, Subject
from nodevet.policy import devices, recovery
from nodevet.policy.draft import RecordDraft
from nodevet.policy.due_tests import awaits_mirror
from nodevet.policy.record import KnownPart

MAX_PARTS = 512  # for each check
Parts = dict[str, KnownPart]  # by UUID


class Replacement(NamedTuple):
    old_uuid: str
    old: KnownPart
    new_uuid: str
    new: KnownPart
    needs_tests: bool
    leaves_slot_empty: bool

    @property
    def message(self) -> str:
        old, new = _describe(self.old_uuid, self.old), _describe(self.new_uuid, self.new)
        return f"{self.new.subject} was replaced: it was {old}, and is now {new}"


def track_parts(draft: RecordDraft, check: str, findings: Sequence[Finding]) -> list[Replacement]:
    """Remembers the parts that a quick check lists, and returns the replacements among them.

    Each check has a list of its own, as two may spell one UUID differently. Call it before the try is stored.
    """
    record, plan = draft.record, draft.plan
    listed = [(f.subject, f.device) for f in findings if f.device and f.device.uuid]
    if not listed or plan.checks[check].deep or plan.confined or not plan.waits:
        return []
    if awaits_mirror(record):  # a list made now would take the place of the mirror's
        return []
    known = record.parts.get(check) or _list_before_boot(draft, check)
    present: Parts = {}
    for subject, device in listed:
        before = known.get(device.uuid)
        present.setdefault(device.uuid, KnownPart(subject, device.serial or (before.serial if before else "")))
    unsure = {f.subject for f in findings if f.outcome in (Outcome.UNKNOWN, Outcome.FAIL, Outcome.WARN)}
    muted = check in record.silences or plan.checks[check].observes
    replacements = []
    for old, new in _pair(known, present, unsure):
        # A virtual machine that was stopped and started has other hardware, and nobody has worked on it.
        kept = any(uuid in known and _kind(part.subject) == _kind(known[old].subject) for uuid, part in present.items())
        moved = plan.may_move and not kept and known[old].subject in record.unseen_devices
        empty = all(part.subject != known[old].subject for part in present.values())
        replacements.append(Replacement(old, known[old], new, present[new], not (moved or muted), empty))
    if plan.tests_new_nodes and not muted:
        seen = {*known, *(each.new_uuid for each in replacements), *(each.uuid for each in record.devices.values())}
        _hold_for_added_devices(draft, [part.subject for uuid, part in present.items() if uuid not in seen])
    lists = {name: parts for name, parts in record.parts.items() if name in plan.checks} | {check: known}
    for each in replacements:  # so that no second check tells of it again
        for name in [name for name, parts in lists.items() if each.old_uuid in parts]:
            others = {uuid: part for uuid, part in lists[name].items() if uuid != each.old_uuid}
            lists[name] = others | {each.new_uuid: each.new}
    record.parts = lists | {check: dict([*(lists[check] | present).items()][-MAX_PARTS:])}
    return replacements


def apply_replacements(draft: RecordDraft, check: str, replacements: Sequence[Replacement]) -> None:
    """Puts each into the history, and keeps its slot out, unless a fault of the old part does so already."""
    for each in replacements:
        subject = each.new.subject
        draft.add_action(each.message, code="replaced", check=check, subject=subject)
        if each.leaves_slot_empty:
            devices.vacate_slot(draft, each.old.subject, each.message)
        faults = [effect.fault for tracked, effect in draft.effects() if tracked.repaired and effect.counts]
        may_be_capped = bool(draft.record.cap.patience)  # the hub may let work in despite such a fault
        covered = any(f.subject == subject and f.stops_work and not (may_be_capped and f.cappable) for f in faults)
        if each.needs_tests and (not covered or any((f.subject, f.code) == (subject, PART_REPLACED) for f in faults)):
            recovery.require_tests(draft, Finding(subject, Outcome.FAIL, PART_REPLACED, each.message), each.new_uuid)


def _hold_for_added_devices(draft: RecordDraft, subjects: Sequence[str]) -> None:
    """A new node's tests may have skipped its GPUs, if their driver was installed later."""
    awaited = draft.record.pending and any(tracked.matches((AGENT, NEW_NODE)) for tracked in draft.faults())
    if not awaited and (added := [subject for subject in subjects if Subject.abilities(subject).allocatable]):
        message = f"{added[0]} is new, and the node has not passed its tests with it yet"
        recovery.require_tests(draft, Finding(Subject.NODE, Outcome.FAIL, NEW_NODE, message))


def _list_before_boot(draft: RecordDraft, check: str) -> Parts:
    """For a check with no list, as after an upgrade or from a mirror: its devices of the boot before."""
    record = draft.record
    return {
        device.uuid: KnownPart(subject, device.serial)
        for subject, device in record.devices.items()
        if device.uuid and subject in record.unseen_devices and subject in record.covers.get(check, ())
    }


def _pair(known: Mapping[str, KnownPart], present: Parts, unsure: set[str]) -> Iterator[tuple[str, str]]:
    """The UUIDs of each old part and its replacement. A part that has only moved, or was added, replaces none."""
    for uuid, part in present.items():
        if uuid in known and known[uuid].serial not in ("", part.serial):
            yield uuid, uuid
    gone = {uuid: part.subject for uuid, part in reversed([*known.items()]) if uuid not in present}
    new = {uuid: part.subject for uuid, part in present.items() if uuid not in known}
    for same_slot in (True, False):  # a boot may have renumbered the slots too
        for uuid, subject in [*new.items()]:
            if same_slot:
                fitting = (old for old, slot in gone.items() if slot == subject)
            else:
                fitting = (old for old, slot in gone.items() if _kind(slot) == _kind(subject) and slot not in unsure)
            if old := next(fitting, None):
                del gone[old], new[uuid]
                yield old, uuid


def _kind(subject: str) -> str:
    return subject.partition(":")[0]


def _describe(uuid: str, part: KnownPart) -> str:
    return f"serial number {part.serial} ({uuid})" if part.serial not in ("", uuid) else uuid
