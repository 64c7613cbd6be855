"""Turns what is new in a log into findings, and keeps the cursor that is stored with their faults."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from nodevet.checks.base import warned
from nodevet.checks.kernel.interpreter import Interpreter, Memory
from nodevet.checks.kernel.lines import Record
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.sources import KmsgSource, TextSource
from nodevet.host import Host, boot
from nodevet.model import Finding, Occurrence, Outcome, Remedy, Subject

SLICE = 0.1  # seconds of reading before what was found is reported
MAX_ERRORS = 100  # different ones in a report
SLACK = 5.0
HOUR, DAY = 3600.0, 86400.0


class Cursor(msgspec.Struct):
    path: str
    boot_id: str
    position: Any = None
    memory: Memory = msgspec.field(default_factory=Memory)
    old: bool = True  # reading what was there before the agent started in this boot
    first: bool = True  # and no agent has read this log before


class Follower:
    def __init__(self, source: KmsgSource | TextSource, rules: Rules, cursor: Cursor) -> None:
        self.source = source
        self.cursor = cursor
        self.more = False
        self._rules = rules
        self._interpreter = Interpreter(rules, cursor.memory)
        self._found: list[Finding] = []
        self._index: dict[tuple[str, str, Outcome, Remedy], int] = {}
        self._uptime = 0.0

    async def read(self, host: Host) -> list[Finding]:
        loop, cursor = asyncio.get_running_loop(), self.cursor
        uptime, now = boot.uptime(host), datetime.now(UTC)
        # The backlog is read whole if it can be: a later line may recover from an earlier one, or begin a boot.
        end = loop.time() + ((host.deadline - loop.time()) * 0.7 if cursor.old else SLICE)
        while True:
            batch = await self.source.read(host)
            for record in batch.records:
                if not cursor.old:
                    self._interpret(record, now)
                elif self._of_this_boot(record, uptime, now):
                    self._interpret(record, min(record.time or now, now))
            if batch.lost and not cursor.old:
                self._keep(
                    replace(warned(Subject.NODE, "log-overrun", batch.lost), occurrence=Occurrence(now, lasts=HOUR))
                )
            self.more = batch.more
            if not batch.more or loop.time() > end or (len(self._found) >= MAX_ERRORS and not cursor.old):
                break
            await asyncio.sleep(0)
        cursor.position, cursor.memory = self.source.position, self._interpreter.memory
        cursor.old, cursor.first = cursor.old and self.more, cursor.first and self.more
        found, self._found, self._index = self._found, [], {}
        return found if len(found) <= 2 * MAX_ERRORS else _essentials(found)

    def _of_this_boot(self, record: Record, uptime: float, now: datetime) -> bool:
        if isinstance(self.source, KmsgSource):
            return True
        restarted = record.uptime is not None and record.uptime < 60 < self._uptime - record.uptime
        self._uptime = self._uptime if record.uptime is None else record.uptime
        if record.boot or restarted:  # all so far was an earlier boot's
            self._found, self._index = [], {}
            self._interpreter = Interpreter(self._rules, Memory())
        if record.time:
            return record.time >= now - timedelta(seconds=uptime + SLACK)
        return (record.uptime or 0) <= uptime + 60

    def _interpret(self, record: Record, time: datetime) -> None:
        seconds = record.uptime if record.uptime is not None else (record.time or time).timestamp()
        repeats = range(min(record.count, MAX_ERRORS))
        for finding in (finding for _ in repeats for finding in self._interpreter.read(record.message, seconds, time)):
            if (
                self.cursor.first
                and finding.occurrence
                and (finding.outcome, finding.remedy) == (Outcome.FAIL, Remedy.RESET_GPU)
            ):
                # A reset leaves no line, so this GPU may have had one long ago.
                doubtful = replace(
                    finding.occurrence, unconfirmed=True, lasts=DAY + (datetime.now(UTC) - time).total_seconds()
                )
                finding = replace(finding, occurrence=doubtful)
            self._keep(finding)

    def _keep(self, finding: Finding) -> None:
        """A storm is one finding; but an error that follows its recovery, or a reset, is news again."""
        if finding.outcome is Outcome.PASS:
            undone = [
                name
                for name in self._index
                if name[0] == finding.subject and (finding.reset or name[1] == finding.code)
            ]
        else:
            undone = [(finding.subject, finding.code, Outcome.PASS, Remedy.NONE)]
        for name in undone:
            self._index.pop(name, None)
        name = finding.subject, finding.code, finding.outcome, finding.remedy
        if name not in self._index:
            self._index[name] = len(self._found)
            self._found.append(finding)
        elif finding.outcome is Outcome.WARN:  # it expires from its latest line
            self._found[self._index[name]] = finding


def _essentials(findings: list[Finding]) -> list[Finding]:
    """Of a long backlog, what decides the verdict: the last word on each error, failures before all else."""
    last = {(f.subject, f.code, f.outcome): f for f in findings}
    kept = {id(f) for f in sorted(last.values(), key=lambda f: f.outcome is Outcome.WARN)[: 2 * MAX_ERRORS]}
    return [finding for finding in findings if id(finding) in kept]
