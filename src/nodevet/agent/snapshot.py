"""What the agent stores of a node, apart from its history."""

from typing import Any

import msgspec

from nodevet.agent.migration import migrated
from nodevet.checks.notes import Notes
from nodevet.policy import Record


class Snapshot(msgspec.Struct):
    """The record and the notes. It is written whole, in one transaction with its events."""

    record: Record = msgspec.field(default_factory=Record)
    notes: dict[str, Notes] = {}  # by check and kind


class _AnyRelease(msgspec.Struct):
    record: dict[str, Any] = {}
    notes: dict[str, Notes] = {}


def decode_snapshot(text: str | bytes) -> Snapshot:
    """Reads a snapshot that this or an earlier release stored. Raises `msgspec.DecodeError`."""
    stored = msgspec.json.decode(text, type=_AnyRelease)
    return Snapshot(migrated(stored.record, stored.notes), stored.notes)
