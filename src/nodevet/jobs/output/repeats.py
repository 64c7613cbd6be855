"""Hides the lines that would tell nothing new, so that a storm of errors is cheap to read."""

import re
from collections import Counter

from nodevet.jobs.output.evidence import MAX_CLUES
from nodevet.jobs.output.rules import OutputRule

MAX_SHAPES = 2000
MAX_KNOWN = 20_000  # processes, and hosts' reports
MAX_LENGTH = 1024  # of a line that is remembered whole

_VARYING = b"0123456789abcdef "  # what is left of a line without these is its shape
_TIME = re.compile(rb"[ T](?<=\d.)\d\d:\d\d:\d\d(?:[.,]\d+)?")


class RepeatedLines:
    """The lines that have been read since the job last made progress. Lines are given without their line feed."""

    def __init__(self) -> None:
        self._counts: Counter[OutputRule] = Counter()
        self._muted: set[bytes] = set()
        self._messages: dict[bytes, bytes] = {}  # by shape
        self._printers: set[tuple[bytes, bytes]] = set()
        self._reports: dict[bytes, set[bytes]] = {}  # by torchrun's host line, the rank lines that followed it
        self._report_count = 0

    def hide(self, block: bytes) -> bytes:
        """Overwrites repeated lines, so that every other line keeps its position."""
        if not (self._muted or self._printers or self._reports):
            return block
        lines = block.split(b"\n")
        for index, shape in enumerate(block.translate(None, _VARYING).split(b"\n")[:-1]):
            line = lines[index]
            if shape in self._muted or (shape in self._messages and self._printer(line, shape) in self._printers):
                lines[index] = bytes(len(line))
            elif line in self._reports and lines[index + 1] in self._reports[line]:
                lines[index : index + 2] = bytes(len(line)), bytes(len(lines[index + 1]))
        return b"\n".join(lines)

    def count(self, rule: OutputRule, line: bytes) -> None:
        """Mutes the line's shape once its rule has had enough lines."""
        self._counts[rule] += 1
        if self._counts[rule] > MAX_CLUES:
            self.mute(line)

    def mute(self, line: bytes) -> None:
        """Hides lines that differ from this one only in their numbers."""
        if len(self._muted) < MAX_SHAPES:
            self._muted.add(line.translate(None, _VARYING))

    def note_printer(self, line: bytes, message: bytes) -> None:
        """Hides lines of this shape that are the same up to the end of the message, but for the time of day."""
        shape = line.translate(None, _VARYING)
        room = len(self._messages) < MAX_SHAPES and len(self._printers) < MAX_KNOWN
        if room and len(line) <= MAX_LENGTH and self._messages.setdefault(shape, message) in line:
            self._printers.add(self._printer(line, shape))

    def note_report(self, host_line: bytes, rank_line: bytes) -> None:
        """Hides these two lines where they are together again."""
        if self._report_count < MAX_KNOWN and len(host_line) + len(rank_line) <= MAX_LENGTH:
            self._report_count += 1
            self._reports.setdefault(host_line, set()).add(rank_line)

    def _printer(self, line: bytes, shape: bytes) -> tuple[bytes, bytes]:
        return shape, _TIME.sub(b"", line.partition(self._messages[shape])[0])
