"""Reads a saved log without stopping at lines that can't matter yet."""

from collections.abc import Callable
from copy import copy
from functools import cache

from nodevet.checks.kernel import patterns
from nodevet.checks.kernel.lines import KernelRecord, LogReader
from nodevet.checks.kernel.rules import XID_LINE, Rules


class Skimmer:
    """A reader that looks for a rule's later lines only once it has seen the line that starts the rule.

    A healthy log is full of such lines, such as "mounted filesystem" and stack frames, and they mean nothing alone.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = list(rules.rules.values())
        self._unseen = {rule.code for rule in self._rules if rule.recovery or rule.then or rule.until}
        self.reader = LogReader(self._prefilter(), strict=False)

    def feed(self, data: bytes) -> list[KernelRecord]:
        return self._read(lambda reader: reader.feed(data))

    def flush(self) -> list[KernelRecord]:
        return self._read(LogReader.flush)

    def _read(self, step: Callable[[LogReader], list[KernelRecord]]) -> list[KernelRecord]:
        before = copy(self.reader)
        records = step(self.reader)
        if not (records and self._unseen):
            return records
        text = "\n".join(record.message for record in records).encode()
        if not self._starts(self._unseen).search(text):
            return records
        self._unseen = {code for code in self._unseen if not self._starts({code}).search(text)}
        self.reader = before
        self.reader.use(self._prefilter())
        return step(self.reader)

    def _starts(self, codes: set[str]) -> patterns.Regex:
        return _any_of(tuple(text for rule in self._rules if rule.code in codes for text in rule.pattern))

    def _prefilter(self) -> patterns.Regex:
        started = [rule for rule in self._rules if rule.code not in self._unseen]
        follow_ups = [text for rule in started for text in (*rule.recovery, *rule.then, *rule.until)]
        return patterns.prefilter([XID_LINE, *(text for rule in self._rules for text in rule.pattern), *follow_ups])


_any_of = cache(patterns.prefilter)
