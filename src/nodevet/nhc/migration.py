"""Moves what nodevet 0.1.0 stored of NHC's lines to the names that those checks have today.

That release put a line's arguments into its name and its messages. Only the configuration can tell which line an old
name stood for, so the agent's own migration can't do this. No event is recorded, as it would show the old name.
"""

import os
import re
from collections.abc import Container, Mapping
from typing import TypeVar

from msgspec.structs import replace

from nodevet.model import Spell, Subject
from nodevet.policy import CheckPolicy, Record
from nodevet.policy.plan import KnownCheck
from nodevet.policy.record import StoredFinding, TrackedFault, key
from nodevet.runtime.digest import sha256_hex

T = TypeVar("T")
_MESSAGE = "a line of NHC did not pass before the upgrade"
_ARGUMENT_WAS_SUBJECT = ("ps-daemon", "ps-blacklist")  # these codes are now about the node


def rename_old_checks(record: Record, checks: Mapping[str, CheckPolicy], commands: Mapping[str, str]) -> Record:
    """The record with its faults and silences under today's names. `commands` has each NHC check's line, by name."""
    names: dict[str, str] = {}
    for name, command in commands.items():
        names[_old_name(name.rpartition(".")[0], command, names)] = name
    names = {old: new for old, new in names.items() if _is_stored_the_old_way(record, old, new)}
    if not names:
        return record

    def moved(values: Mapping[str, T]) -> dict[str, T]:
        return {names.get(name, name): value for name, value in values.items()}

    def moved_key(name: str) -> str:
        check, code, subject = name.split(" ", 2)
        return key(names[check], _subject(subject, code), code) if check in names else name

    def moved_fault(tracked: TrackedFault) -> TrackedFault:
        tracked = replace(tracked, awaiting=moved(dict.fromkeys(tracked.awaiting, "")))
        if names.keys().isdisjoint(tracked.findings):
            return tracked
        findings = moved({check: _without_arguments(stored) for check, stored in tracked.findings.items()})
        return replace(tracked, subject=_subject(tracked.subject, tracked.code), findings=findings)

    def moved_spell(spell: Spell) -> Spell:
        if spell.check not in names:
            return spell
        return replace(spell, check=names[spell.check], subject=_subject(spell.subject, spell.code), message=_MESSAGE)

    results = {name: result for name, result in record.results.items() if name not in names}
    for old, new in names.items():
        if result := record.results.get(old):
            results[new] = replace(result, summary=replace(result.summary, name=new, message=""))
    return replace(
        record,
        faults={tracked.key: tracked for tracked in map(moved_fault, record.faults.values())},
        cleared={moved_key(name): each for name, each in record.cleared.items()},
        checks=moved(record.checks) | {new: KnownCheck(checks[new].source) for new in names.values()},
        results=results,
        silences={name: replace(each, check=name) for name, each in moved(record.silences).items()},
        covers=moved(record.covers),
        spells={moved_key(name): moved_spell(spell) for name, spell in record.spells.items()},
        ended_spells=tuple(map(moved_spell, record.ended_spells)),
    )


def _is_stored_the_old_way(record: Record, old: str, new: str) -> bool:
    # The agent's migration can give such a check no more of a source than its kind. A mirror has not even that.
    if known := record.checks.get(old):
        return known.source in ("nhc", f"unknown {old}")
    return old != new and old in record.silences


def _old_name(table: str, command: str, taken: Container[str]) -> str:
    words = re.sub(r"[^A-Za-z0-9_]+", "-", command.removeprefix("check_")).strip("-")
    name, salt = f"{table}.{words}", command
    while len(name) > 64 or name in taken:
        salt = sha256_hex(os.fsencode(salt))
        name = f"{name[:57]}-{salt[:6]}"
    return name


def _subject(subject: str, code: str) -> str:
    return Subject.NODE if code in _ARGUMENT_WAS_SUBJECT else subject


def _without_arguments(stored: StoredFinding) -> StoredFinding:
    old = stored.finding
    evidence = f"{old.message}\n{old.evidence}".strip()
    finding = replace(old, subject=_subject(old.subject, old.code), message=_MESSAGE, evidence=evidence)
    return replace(stored, finding=finding)
