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


class _Case(Struct):
    fault: Fault
    passes: int = 0
    next_pass: float = 0.0
    returns: int = 0
    repairs: tuple[datetime, ...] = ()
    awaiting: dict[str, str] = {}
    deep: bool = False
    occurrence: Occurrence | None = None


class _Suspicion(Struct):
    subject: str
    severity: Severity
    since: datetime
    clock: float
    tries: int = 0
    excused: bool = False


class _Result(Struct):
    suspicions: tuple[_Suspicion, ...] = ()


class _Record(Struct):
    """The fields that have changed since."""

    cases: dict[str, _Case] = {}
    pasts: dict[str, ClearedFault] = {}
    results: dict[str, _Result] = {}


def migrated(fields: dict[str, Any], notes: Mapping[str, Notes]) -> Record:
    """The record that these fields describe, in either form. Raises `msgspec.ValidationError`."""
    record = msgspec.convert(fields, Record)
    if "cases" not in fields:
        return record
    old = msgspec.convert(fields, _Record)
    record.checks = {
        name.partition(" ")[0]: KnownCheck(_source(name, each)) for name, each in notes.items() if " " in name
    }
    spells = {}
    for name, case in old.cases.items():
        tracked, check = _fault(case, record.boot_id), case.fault.check
        if twin := record.faults.get(tracked.key):
            tracked = replace(
                tracked, findings=twin.findings | tracked.findings, repaired=twin.repaired and tracked.repaired
            )
        record.faults[tracked.key] = tracked
        if name in record.spells:
            spells[tracked.key] = record.spells[name]
        if check not in (OPERATOR, AGENT):
            known = record.checks.get(check, KnownCheck(f"unknown {check}"))
            record.checks[check] = replace(known, severity=Severity.WARNING) if _was_lowered(case) else known
    record.spells = spells
    for name, past in old.pasts.items():  # nothing says which of them came from a log
        _, code, subject = name.split(" ", 2)
        record.cleared[name] = record.cleared[key("", subject, code)] = past
    for name, result in old.results.items():
        record.results[name] = replace(record.results[name], streaks=tuple(map(_streak, result.suspicions)))
    return record


def _source(name: str, notes: Notes) -> str:
    """As far as the notes tell, so that a default check can get a new name in the same step as the upgrade."""
    kind, cursor = name.partition(" ")[2], notes.data.get("cursor")
    return f"{kind} {cursor.get('path')}" if kind == "kernel_log" and isinstance(cursor, dict) else kind


def _was_lowered(case: _Case) -> bool:
    """A line that is a warning by its rule has a time to expire. One without was a failure, in a check that warns."""
    return bool(case.occurrence and not case.occurrence.lasts and case.fault.severity is Severity.WARNING)


def _fault(case: _Case, boot_id: str) -> TrackedFault:
    fault, occurrence = case.fault, case.occurrence
    failed = fault.severity is Severity.CRITICAL or _was_lowered(case) or bool(occurrence and occurrence.unconfirmed)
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
        passes=case.passes,
        next_pass=case.next_pass,
        returns=case.returns,
        repairs=case.repairs,
        outlived_repairs=outlived,
        repaired=fault.clears_on is ClearsOn.VERIFICATION,
        awaiting=case.awaiting,
        deep=case.deep,
    )


def _streak(old: _Suspicion) -> FailureStreak:
    outcome = Outcome.FAIL if old.severity is Severity.CRITICAL else Outcome.WARN
    return FailureStreak(old.subject, outcome, old.since, old.clock, old.tries, old.excused)
