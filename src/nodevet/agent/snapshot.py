"""What the agent stores of a node, apart from its history."""

import msgspec

from nodevet.checks.notes import Notes
from nodevet.policy import Record


class Snapshot(msgspec.Struct):
    """The record and the notes. It is written whole, in one transaction with its events."""

    record: Record = msgspec.field(default_factory=Record)
    notes: dict[str, Notes] = {}  # by check and kind


def decode_snapshot(text: str | bytes) -> Snapshot:
    """Reads a stored snapshot. Raises `msgspec.DecodeError`."""
    return msgspec.json.decode(text, type=Snapshot)
