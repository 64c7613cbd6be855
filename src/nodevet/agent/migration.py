"""Reads the record as nodevet 0.1.0 stored it, in `state.db` and in the mirror.

That release kept each fault with its severity and remedy as configured. They are taken as what the check saw, except
where the record shows more.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nodevet.checks.notes import Notes
from nodevet.model import AGENT, OPERATOR, ClearsOn, Fault, Finding, Occurrence, Outcome, Remedy, Scope, Severity
from nodevet.policy.plan import KnownCheck
from nodevet.policy.record import ClearedFault, FailureStreak, Record, StoredFinding, TrackedFault, key

_SURVIVE_REBOOT = ("fs-corrupt", "raid-failed", "raid-degraded", "disk-io-error", "disk-offline", "disk-medium-error")


class _OldFault(Struct):
    fault: Fault
    passes: int = 0
    next_pass: float = 0.0
    returns: int = 0
    repairs: tuple[datetime, ...] = ()
    awaiting: dict[str, str] = {}
    deep: bool = False
    occurrence: Occurrence | None = None


class _OldStreak(Struct):
    subject: str
    severity: Severity
    since: datetime
    clock: float
    tries: int = 0
    excused: bool = False


class _OldResult(Struct):
    suspicions: tuple[_OldStreak, ...] = ()


class _OldRecord(Struct):
    """The fields of the record that have changed since 0.1.0."""

    cases: dict[str, _OldFault] = {}
    pasts: dict[str, ClearedFault] = {}
    results: dict[str, _OldResult] = {}


def migrate_record(record: Record, fields: dict[str, Any], notes: Mapping[str, Notes]) -> None:
    """Fills in `record` from those of the `fields` that have changed since. Raises `msgspec.ValidationError`."""
    old = msgspec.convert(fields, _OldRecord)
    record.checks = {
        name.partition(" ")[0]: KnownCheck(_source(name, each)) for name, each in notes.items() if " " in name
    }
    spells = {}
    for name, stored in old.cases.items():
        tracked, check = _convert_fault(stored, record.boot_id), stored.fault.check
        if twin := record.faults.get(tracked.key):
            tracked = replace(
                tracked, findings=twin.findings | tracked.findings, repaired=twin.repaired and tracked.repaired
            )
        record.faults[tracked.key] = tracked
        if name in record.spells:
            spells[tracked.key] = record.spells[name]
        if check not in (OPERATOR, AGENT):
            known = record.checks.get(check, KnownCheck(f"unknown {check}"))
            record.checks[check] = replace(known, severity=Severity.WARNING) if _was_lowered(stored) else known
    record.spells = spells
    for name, past in old.pasts.items():  # nothing says which of them came from a log
        _, code, subject = name.split(" ", 2)
        record.cleared[name] = record.cleared[key("", subject, code)] = past
    for name, result in old.results.items():
        record.results[name] = replace(record.results[name], streaks=tuple(map(_convert_streak, result.suspicions)))


def _source(name: str, notes: Notes) -> str:
    """A check's source, as far as its notes tell. A default check can then be renamed during the upgrade."""
    kind, cursor = name.partition(" ")[2], notes.data.get("cursor")
    return f"{kind} {cursor.get('path')}" if kind == "kernel_log" and isinstance(cursor, dict) else kind


def _was_lowered(stored: _OldFault) -> bool:
    """Whether a failure was stored as a warning because its check only warns. A true warning would expire."""
    return bool(stored.occurrence and not stored.occurrence.lasts and stored.fault.severity is Severity.WARNING)


def _convert_fault(stored: _OldFault, boot_id: str) -> TrackedFault:
    fault, occurrence = stored.fault, stored.occurrence
    failed = fault.severity is Severity.CRITICAL or _was_lowered(stored) or bool(occurrence and occurrence.unconfirmed)
    outlived = fault.clears_on is ClearsOn.OPERATOR and fault.check not in (OPERATOR, AGENT)
    remedy = (Remedy.RESET_GPU if fault.scope is Scope.DEVICE else Remedy.REBOOT) if outlived else fault.remedy
    if occurrence and fault.code in _SURVIVE_REBOOT and (failed or fault.code == "raid-degraded"):
        occurrence = replace(occurrence, survives_reboot=True, lasts=0.0)
    finding = Finding(
        fault.subject,
        Outcome.FAIL if failed else Outcome.WARN,
        fault.code,
        fault.message,
        remedy,
        fault.evidence,
        fault.shared,
        occurrence=occurrence,
        secondary=fault.secondary,
    )
    return TrackedFault(
        fault.subject,
        fault.code,
        {fault.check: StoredFinding(finding, fault.since)},
        fault.uuid,
        boot_id,
        passes=stored.passes,
        next_pass=stored.next_pass,
        returns=stored.returns,
        repairs=stored.repairs,
        outlived_repairs=outlived,
        repaired=fault.clears_on is ClearsOn.VERIFICATION,
        awaiting=stored.awaiting,
        deep=stored.deep,
    )


def _convert_streak(old: _OldStreak) -> FailureStreak:
    outcome = Outcome.FAIL if old.severity is Severity.CRITICAL else Outcome.WARN
    return FailureStreak(old.subject, outcome, old.since, old.clock, old.tries, old.excused)
