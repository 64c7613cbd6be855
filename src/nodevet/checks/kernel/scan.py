"""Works out the verdict that a saved kernel log implies, host by host and boot by boot, as the agent would."""

from collections.abc import Callable, Iterable
from copy import copy
from datetime import UTC, datetime
from functools import cache

from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet import policy
from nodevet.checks.attempt import sanitize
from nodevet.checks.base import passed, unknown
from nodevet.checks.kernel import patterns
from nodevet.checks.kernel.interpreter import Interpreter
from nodevet.checks.kernel.lines import KernelRecord, LogReader
from nodevet.checks.kernel.rules import XID_LINE, Rules
from nodevet.checks.kernel.unpack import DamagedLog
from nodevet.errors import BadInput
from nodevet.model import Fault, Finding, Outcome, Remedy, Subject, Verdict, one_line

CHECK = "kernel"
NAMELESS = "unknown"  # the host of a log that names none
MAX_HOSTS = 20_000
MAX_LISTED = 256  # for each host: distinct job errors, and faults of earlier boots
MAX_REPLAYS = 100  # of one "message repeated N times"
JUST_BOOTED = 120.0  # seconds of uptime
_FIXED_TIME = datetime(1, 1, 1, tzinfo=UTC)  # the policy's clock stands before every line, so that nothing expires
_any_of = cache(patterns.prefilter)


class JobError(Struct):
    subject: str
    code: str
    message: str
    count: int = 0
    first: datetime | None = None
    last: datetime | None = None


class HostVerdict(Verdict, frozen=True, kw_only=True):
    job_errors: tuple[JobError, ...] = ()
    earlier: tuple[Fault, ...] = ()  # faults that a reboot ended, the latest boot's first


class ScanResult(Struct, frozen=True):
    verdicts: list[HostVerdict]  # never empty
    notes: list[str]  # reasons to doubt them
    undated: datetime  # the `since` of a fault whose line has no date


def scan(pieces: Iterable[bytes], rules: Rules) -> ScanResult:
    skimmer = Skimmer(rules)
    hosts: dict[str, _HostLog] = {}
    started = datetime.now(UTC)
    empty, damage = True, ""

    def take(records: list[KernelRecord]) -> None:
        for record in records:
            if record.host not in hosts:
                if len(hosts) >= MAX_HOSTS:
                    raise BadInput(f"it names more than {MAX_HOSTS} hosts; split it up")
                hosts[record.host] = _HostLog(record.host, rules, started)
            hosts[record.host].read(record)

    try:
        for piece in pieces:
            empty = empty and not piece.strip(b" \t\r\n\0")
            take(skimmer.feed(piece))
    except DamagedLog as error:
        damage = f"{error}, so the end of the log was not read"
    take(skimmer.flush())
    reader = skimmer.reader
    if empty:
        raise BadInput(damage or "it is empty, which says nothing about a node")

    verdicts = [host.verdict(damage) for _, host in sorted(hosts.items()) if host.has_findings]
    notes = [damage] if damage else []
    if reader.ignored:
        notes.append(f"lines that look like the kernel's but come from elsewhere were ignored: {reader.ignored}")
    if not verdicts and not reader.stamped:
        notes.append("no line starts with a time that nodevet knows; is this a kernel log?")
    return ScanResult(verdicts or [_HostLog(reader.first_host, rules, started).verdict(damage)], notes, started)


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


class _HostLog:
    """Applies the rules and the policy to the records of one host."""

    def __init__(self, name: str, rules: Rules, undated: datetime) -> None:
        self._plan = policy.Plan(one_line(name) or NAMELESS, {CHECK: policy.CheckPolicy()}, waits=False)
        self._rules = rules
        self._undated = undated
        self._record = policy.Record()
        self._job_errors: dict[tuple[str, str], JobError] = {}
        self._earlier: dict[tuple[str, str], Fault] = {}
        self._boots = 0
        self._begin()

    def _begin(self) -> None:
        self._interpreter = Interpreter(self._rules)
        self._judged: dict[tuple[str, str], set[tuple[Outcome, Remedy]]] = {}
        self._seconds = self._uptime = 0.0
        self._time = _FIXED_TIME

    @property
    def has_findings(self) -> bool:
        return bool(self._record.faults or self._job_errors or self._earlier)

    def read(self, record: KernelRecord) -> None:
        if self._is_new_boot(record):
            self._reboot()
        if record.time:
            self._time = record.time
            self._seconds = record.time.timestamp()
        if record.uptime is not None:
            self._uptime = self._seconds = record.uptime
        replays = min(record.count, MAX_REPLAYS)
        for replay in range(replays):
            for finding in self._interpreter.read(record.message, self._seconds, record.time or self._undated):
                if finding.remedy is Remedy.RESTART_JOB:
                    self._count(finding, record.time, 1 if replay else 1 + record.count - replays)
                else:
                    self._judge(finding, record.time or self._undated)

    def _is_new_boot(self, record: KernelRecord) -> bool:
        if record.time and record.time < self._time:  # an older file after a newer one, or `journalctl -r`
            return False
        return record.boot or (record.uptime is not None and record.uptime < min(JUST_BOOTED, self._uptime - 10))

    def _reboot(self) -> None:
        if self._record.faults:
            before = self._verdict().faults
            self._boots += 1
            self._observe(passed(Subject.NODE))
            self._record.cleared.clear()  # on a clock that stands still, any two reboots would seem to be in three days
            lasting = {(fault.subject, fault.code) for fault in self._verdict().faults}
            ended = {key: fault for fault in before if (key := (fault.subject, fault.code)) not in lasting}
            older = [item for item in self._earlier.items() if item[0] not in ended]
            self._earlier = dict([*ended.items(), *older][:MAX_LISTED])
        self._begin()

    def _count(self, finding: Finding, time: datetime | None, times: int) -> None:
        key = finding.subject, finding.code
        if key not in self._job_errors and len(self._job_errors) >= MAX_LISTED:
            finding = replace(finding, subject=Subject.NODE, code="other", message="errors beyond those listed")
            key = finding.subject, finding.code
        if key not in self._job_errors:
            finding = sanitize(finding)
            self._job_errors[key] = JobError(finding.subject, finding.code, finding.message, first=time)
        error = self._job_errors[key]
        error.count += times
        error.last = time

    def _judge(self, finding: Finding, time: datetime) -> None:
        """Passes a finding to the policy, unless it is a repeat. So a storm never reaches the policy."""
        if len(self._judged) > 4 * MAX_LISTED:
            self._judged.clear()
        judged = self._judged.setdefault((finding.subject, finding.code), set())
        kind, recovery = (finding.outcome, finding.remedy), (Outcome.PASS, Remedy.NONE)
        if kind in judged and not finding.reset:
            return
        if finding.outcome is Outcome.PASS or recovery in judged:
            judged.clear()
        if finding.reset:
            self._judged.clear()
        judged.add(kind)
        self._observe(sanitize(finding))
        for name, tracked in self._record.faults.items():
            if (stored := tracked.findings[CHECK]).since == _FIXED_TIME:
                since = time if time is self._undated else time.replace(microsecond=0)
                self._record.faults[name] = replace(tracked, findings={CHECK: replace(stored, since=since)})

    def _observe(self, finding: Finding) -> None:
        now = policy.Now(_FIXED_TIME, 0.0, str(self._boots), 0.0)
        self._record = policy.observe(self._record, self._plan, now, policy.CheckReport(CHECK, [finding])).record

    def _verdict(self) -> Verdict:
        return policy.verdict(replace(self._record, pending=False), self._plan)

    def verdict(self, damage: str) -> HostVerdict:
        self._observe(unknown(Subject.NODE, damage) if damage else passed(Subject.NODE))
        verdict = self._verdict()
        if self._job_errors and verdict.remedy is Remedy.NONE:
            verdict = replace(verdict, remedy=Remedy.RESTART_JOB)
        job_errors, earlier = tuple(self._job_errors.values()), tuple(self._earlier.values())
        return HostVerdict(**asdict(verdict), job_errors=job_errors, earlier=earlier)
