"""Applies the rules and the policy to one host's records from a saved log, boot by boot."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet import policy
from nodevet.checks.attempt import sanitize
from nodevet.checks.base import passed, unknown
from nodevet.checks.kernel.interpreter import Interpreter
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.saved_log import SavedRecord
from nodevet.model import Culprit, Fault, Finding, Outcome, Remedy, Subject, Verdict, one_line
from nodevet.policy.codes import CodeSeverity, as_configured, find_severity

CHECK = "kernel"
NAMELESS = "unknown"  # the host of a log that names none
MAX_LISTED = 256  # for each host: distinct job errors, and faults of earlier boots
MAX_REPLAYS = 100  # of one "message repeated N times"
JUST_BOOTED = 120.0  # seconds of uptime
_FIXED_TIME = datetime(1, 1, 1, tzinfo=UTC)  # the policy's clock stands before every line, so that nothing expires


class JobError(Struct):
    subject: str
    code: str
    message: str
    count: int = 0
    first: datetime | None = None
    last: datetime | None = None
    culprit: Culprit = Culprit.JOB  # else it ends a job through no fault of that job


class HostVerdict(Verdict, frozen=True, kw_only=True):
    job_errors: tuple[JobError, ...] = ()
    earlier: tuple[Fault, ...] = ()  # faults that a reboot ended, the latest boot's first


class HostLog:
    """Applies the rules and the policy to the records of one host."""

    def __init__(self, name: str, rules: Rules, undated: datetime, codes: Mapping[str, CodeSeverity]) -> None:
        self._codes = codes
        self._plan = policy.Plan(one_line(name) or NAMELESS, {CHECK: policy.CheckPolicy()}, waits=False)
        self._rules = rules
        self._undated = undated
        self._record = policy.Record()
        self._job_errors: dict[tuple[str, str], JobError] = {}
        self._earlier: dict[tuple[str, str], Fault] = {}
        self._boots = 0
        self._copy = ""
        self._counts: dict[str, Counter[tuple[str, str]]] = {}  # of job errors, in each copy
        self._begin()

    def _begin(self) -> None:
        self._judged: dict[tuple[str, str], set[tuple[Outcome, Remedy, bool]]] = {}
        self._failures: dict[str, SavedRecord] = {}  # by subject: the latest line that was a fault in this boot
        self._begin_copy()

    def _begin_copy(self) -> None:
        self._interpreter = Interpreter(self._rules)
        self._seconds = self._uptime = 0.0
        self._time = _FIXED_TIME

    @property
    def has_findings(self) -> bool:
        return bool(self._record.faults or self._job_errors or self._earlier)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures and self._record.faults)

    def read(self, record: SavedRecord) -> None:
        if record.copy != self._copy:  # a line must not count twice towards a rule's threshold
            self._copy = record.copy
            self._begin_copy()
        if self._is_new_boot(record):
            self._reboot()
        if record.time:
            self._time = record.time
            self._seconds = record.time.timestamp()
        if record.uptime is not None:
            self._uptime = self._seconds = record.uptime
        replays = min(record.count, MAX_REPLAYS)
        for replay in range(replays):
            for given in self._interpreter.read(record.message, self._seconds, record.time or self._undated):
                if find_severity(self._codes, given) is CodeSeverity.IGNORE:
                    continue
                finding = as_configured(self._codes, given)
                if finding.remedy is Remedy.RESTART_JOB:
                    self._count(finding, record.time, 1 if replay else 1 + record.count - replays)
                elif self._is_news(finding, record):
                    self._judge(finding, record.time or self._undated)

    def _is_news(self, finding: Finding, record: SavedRecord) -> bool:
        """Notes a fault's line, and rejects a recovery that came before it: many stores give the newest line first."""
        failure = self._failures.get(finding.subject)
        is_older = bool(failure and failure.time and record.time and record.time < failure.time)
        if finding.outcome is Outcome.FAIL and not is_older and (failure or len(self._failures) < MAX_LISTED):
            self._failures[finding.subject] = record
        return not (is_older and finding.outcome is Outcome.PASS)

    def _is_new_boot(self, record: SavedRecord) -> bool:
        if record.time and record.time < self._time:  # an older file after a newer one, or `journalctl -r`
            return False
        fallen = record.uptime is not None and record.uptime < min(JUST_BOOTED, self._uptime - 10)
        return (record.boot or fallen) and all(_can_end(record, failure) for failure in self._failures.values())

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
            culprit = finding.occurrence.culprit if finding.occurrence else Culprit.JOB
            self._job_errors[key] = JobError(
                finding.subject, finding.code, finding.message, first=time, culprit=culprit
            )
        error = self._job_errors[key]
        counts = self._counts.setdefault(self._copy, Counter())
        counts[key] += times
        error.count = max(error.count, counts[key])
        error.last = time or error.last

    def _judge(self, finding: Finding, time: datetime) -> None:
        """Passes a finding to the policy, unless it is a repeat. So a storm never reaches the policy."""
        if len(self._judged) > 4 * MAX_LISTED:
            self._judged.clear()
        judged = self._judged.setdefault((finding.subject, finding.code), set())
        kind, recovery = (finding.outcome, finding.remedy, finding.lets_jobs_finish), (Outcome.PASS, Remedy.NONE, False)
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

    def verdict(self, doubt: str = "") -> HostVerdict:
        self._observe(unknown(Subject.NODE, doubt) if doubt else passed(Subject.NODE))
        verdict = self._verdict()
        if self._job_errors and verdict.remedy is Remedy.NONE:
            verdict = replace(verdict, remedy=Remedy.RESTART_JOB)
        job_errors, earlier = tuple(self._job_errors.values()), tuple(self._earlier.values())
        return HostVerdict(**asdict(verdict), job_errors=job_errors, earlier=earlier)


def _can_end(boot: SavedRecord, failure: SavedRecord) -> bool:
    """Whether a sign of a boot is known to come after a fault's line, on the same machine."""
    if boot.time and failure.time and boot.time < failure.time:
        return False
    if boot.message.startswith("-- "):  # journalctl says so itself
        return True
    if failure.stamped and not boot.stamped:  # `cat /proc/version`
        return False
    return boot.source == failure.source or bool(boot.time and failure.time and boot.host)
