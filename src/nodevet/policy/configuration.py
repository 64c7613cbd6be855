"""Applies a change of configuration. Checks come, go and get new names, but what they have seen stays."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from nodevet.model import EventType, Fault
from nodevet.policy import recovery
from nodevet.policy.draft import RecordDraft, has_changed
from nodevet.policy.effect import effect_by_check, open_faults
from nodevet.policy.plan import KnownCheck, Plan, strength
from nodevet.policy.record import Record, TrackedFault

MAX_REMOVED = 256  # checks that are remembered with no fault of theirs open
T = TypeVar("T")


class CheckMatches(NamedTuple):
    """Which of the plan's checks carry on from a check of another name."""

    renamed: dict[str, str]  # from the old name to the new
    copied: dict[str, str]  # from a new check to one that stays, and that has the same source


def match_checks(record: Record, plan: Plan) -> CheckMatches:
    """Pairs the plan's checks with the record's by their sources."""
    old, new = record.checks, plan.known_checks
    staying = {name: known for name, known in new.items() if name in old and old[name].source == known.source}
    leaving = {name: known for name, known in old.items() if name not in staying}
    removed = {name: known for name, known in record.removed_checks.items() if name not in new}
    renamed, copied = {}, {}
    # Deep checks choose first: a quick check that took over a deep one's fault would soon clear it.
    for name in sorted((name for name in new if name not in staying), key=lambda name: not new[name].deep):
        if former := _find_with_source(leaving, new[name]):
            renamed[former] = name
            del leaving[former]
        elif name not in old and (twin := _find_with_source(staying, new[name])):
            copied[name] = twin
        elif name not in record.removed_checks and (former := _find_with_source(removed, new[name])):
            renamed[former] = name
            del removed[former]
    return CheckMatches(renamed, copied)


def _find_with_source(checks: Mapping[str, KnownCheck], like: KnownCheck) -> str | None:
    names = [name for name, known in checks.items() if known.source == like.source]
    return min(names, key=lambda name: checks[name].deep != like.deep, default=None)


def apply_plan(draft: RecordDraft) -> None:
    """Brings the record's checks into line with the plan, with an event for each fault that this changes."""
    record, plan = draft.record, draft.plan
    if record.checks == plan.known_checks:
        return
    renamed, copied = match_checks(record, plan)
    _rename_checks(draft, renamed)
    before = open_faults(record, plan)
    for name, twin in copied.items():
        _copy_faults(draft, twin, name)
    _store_known_checks(draft)
    for tracked in draft.faults():
        record.faults[tracked.key] = _with_retirements(draft, tracked)
    _add_change_events(draft, before, open_faults(record, plan))
    for tracked in draft.faults():
        if tracked.repaired:
            recovery.advance_verification(draft, tracked)


def _rename_checks(draft: RecordDraft, names: Mapping[str, str]) -> None:
    if not names:
        return
    record = draft.record

    def moved(values: Mapping[str, T]) -> dict[str, T]:
        kept = {name: value for name, value in values.items() if name not in names}
        return kept | {names[name]: value for name, value in values.items() if name in names}

    def moved_fault(tracked: TrackedFault) -> TrackedFault:
        return replace(tracked, findings=moved(tracked.findings), awaiting=moved(tracked.awaiting))

    def moved_keys(values: Mapping[str, T]) -> dict[str, T]:
        parts = ((name.partition(" "), value) for name, value in values.items())
        return {f"{names.get(check, check)} {rest}": value for (check, _, rest), value in parts}

    # Where a name that is in use takes over another check, both may have the same fault. The worse one stays.
    faults = sorted(draft.faults(), key=lambda tracked: strength(draft.effect_of(tracked).fault.remedy))
    record.faults = {tracked.key: tracked for tracked in map(moved_fault, faults)}
    record.condemned = {uuid: tuple(map(moved_fault, faults)) for uuid, faults in record.condemned.items()}
    record.cleared = moved_keys(record.cleared)
    record.spells = moved_keys(record.spells)
    record.checks = moved(record.checks)
    record.removed_checks = moved(record.removed_checks)
    record.covers = moved(record.covers)
    record.silences = {name: replace(each, check=name) for name, each in moved(record.silences).items()}
    record.fault_silences = tuple(replace(s, check=names.get(s.check, s.check)) for s in record.fault_silences)
    results = moved(record.results)
    record.results = {name: replace(each, summary=replace(each.summary, name=name)) for name, each in results.items()}
    record.renamed = {former: names.get(name, name) for former, name in record.renamed.items()} | dict(names)
    for former, name in names.items():
        draft.add_action(f"the check {former} is now named {name}", check=name, code="renamed")


def _copy_faults(draft: RecordDraft, twin: str, name: str) -> None:
    """Gives a second check of one source what it would not find by itself: occurrences, and deep faults."""
    deep = draft.plan.checks[twin].deep and draft.plan.checks[name].deep
    for tracked in draft.faults():
        if twin in tracked.awaiting and draft.plan.checks[name].deep == tracked.deep:
            tracked = draft.record.faults[tracked.key] = replace(tracked, awaiting=tracked.awaiting | {name: ""})
        if twin in tracked.findings and (deep or not tracked.polled):
            others = {} if tracked.polled else tracked.findings
            copy = replace(tracked, findings=others | {name: tracked.findings[twin]})
            draft.record.faults[copy.key] = copy


def _store_known_checks(draft: RecordDraft) -> None:
    record, checks = draft.record, draft.plan.known_checks
    for name in list(record.results):
        old = record.checks.get(name)
        # Another log may hold lines whose faults have been cleared, which only a check's first report is tested for.
        new_source = name in checks and old and old.source != checks[name].source
        other_log = new_source and "logs" in draft.plan.checks[name].groups
        if name not in checks or other_log:
            del record.results[name]
    removed = {name: known for name, known in (record.removed_checks | record.checks).items() if name not in checks}
    needed = {check for tracked in draft.faults() for check in tracked.findings}
    for name in [name for name in removed if name not in needed][:-MAX_REMOVED]:
        del removed[name]
    record.checks = dict(checks)
    record.removed_checks = removed
    record.covers = {name: subjects for name, subjects in record.covers.items() if name in checks}
    record.renamed = {old: new for old, new in record.renamed.items() if old not in checks and new in checks | removed}


def _with_retirements(draft: RecordDraft, tracked: TrackedFault) -> TrackedFault:
    """Retires a removed check's findings that only it could clear. Hardware that awaits a remedy keeps its fault."""
    findings = {}
    for check, stored in tracked.findings.items():
        if options := draft.plan.checks.get(check):
            # A quick check is about to run again, and decides then: it may have been mended long ago.
            retired = stored.retired and tracked.polled and not options.deep
        else:
            clears_on = effect_by_check(draft.record, draft.plan, tracked, check).fault.clears_on
            occurrence = stored.finding.occurrence
            retired = clears_on in recovery.ENDS_WITHOUT_REPAIR and not (occurrence and occurrence.survives_reboot)
        findings[check] = replace(stored, retired=retired)
    return replace(tracked, findings=findings)


def _add_change_events(draft: RecordDraft, before: Mapping[str, Fault], after: Mapping[str, Fault]) -> None:
    for name, fault in before.items():
        if name not in after:
            gone = fault.check not in draft.plan.checks
            why = "is no longer configured" if gone else f"now makes no fault of {fault.code}"
            draft.add_fault_event(EventType.RETIRED, fault, f"the check {fault.check} {why}")
    for name, fault in after.items():
        if name not in before:
            draft.add_fault_event(EventType.OPENED, fault, fault.message)
        elif has_changed(before[name], fault) or before[name].observed != fault.observed:
            message = f"the configuration has changed: {fault.message}"
            draft.add_fault_event(EventType.CHANGED, fault, message, before=before[name])
