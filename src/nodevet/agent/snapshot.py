"""What the agent stores of a node, apart from its history."""

from typing import Any

import msgspec

from nodevet.checks.notes import Notes
from nodevet.model import Hold, HoldKind
from nodevet.policy import Record


class Snapshot(msgspec.Struct):
    """The record and the notes. It is written whole, in one transaction with its events."""

    record: Record = msgspec.field(default_factory=Record)
    notes: dict[str, Notes] = {}  # by check and kind


class _UntypedSnapshot(msgspec.Struct):
    record: dict[str, Any] = {}
    notes: dict[str, Notes] = {}


def decode_snapshot(text: str | bytes) -> Snapshot:
    """Reads a snapshot that this or an earlier release stored. Raises `msgspec.DecodeError`."""
    stored = msgspec.json.decode(text, type=_UntypedSnapshot)
    record = msgspec.convert(stored.record, Record)
    if maintenance := stored.record.get("maintenance"):  # from before it was one of the holds
        fields = msgspec.convert(maintenance, dict[str, Any])
        record.put_hold(msgspec.convert(fields | {"kind": HoldKind.MAINTENANCE}, Hold))
    if "cases" in stored.record:  # 0.1.0 wrote it
        from nodevet.agent.migration import migrate_record

        migrate_record(record, stored.record, stored.notes)
    return Snapshot(record, stored.notes)
