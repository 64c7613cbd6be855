"""The keys of a rule file: what a kernel message or an Xid means."""

import re
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from nodevet.checks.kernel.patterns import Patterns, compiled, group_names
from nodevet.config import Duration, OptionError, suggest
from nodevet.model import MAX_EVIDENCE, Culprit, Finding, Occurrence, Outcome, Remedy, Subject, as_code, one_line

MAX_COUNT = 1000
FAILED_GPU = "failed_gpu"  # every rule has this placeholder
TIMES = "times"  # the group that says how many errors a line stands for
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class RuleLevel(StrEnum):
    HARMLESS = "harmless"
    WARNING = "warning"
    CRITICAL = "critical"


class Meaning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys that rules and Xids share."""

    message: str = ""
    """What happened. Anyone on the node can read it, so leave out text that a user chose."""
    severity: RuleLevel = RuleLevel.CRITICAL
    """`critical`, `warning`, or `harmless` for a line that means nothing."""
    remedy: Remedy = Remedy.INVESTIGATE
    """`restart_job` makes it a job's error: an event, and no fault."""
    culprit: Culprit = Culprit.JOB
    """If it is not critical, [whose fault](blame.md) the end of a job then is: `job`, `node`, `shared` or `unknown`."""
    lasts: Duration = Duration(86400)
    """A warning expires after this long with no repeat."""
    cleared_by: str = ""
    """The name of a polled check whose passes clear the fault."""
    fail_for: Duration = Duration(0)
    """With `recovery` or `cleared_by`: the least time that the failure must last before it counts."""
    survives_reboot: bool = False
    """It is damage to a disk or its data. Neither time nor a reboot clears it."""
    maintenance_causes: bool = False
    """Planned work does this to healthy hardware, so it is ignored during maintenance."""
    shared: bool = False
    """It is about something that other nodes use too."""
    secondary: bool = False
    """It usually follows from another error, which is then shown first."""
    enabled: bool = True
    """`false` turns it off."""

    def __post_init__(self) -> None:
        if not self.lasts:
            raise OptionError("lasts", "must be longer than 0s")

    def finding(self, subject: str, code: str, message: str, time: datetime, evidence: str, recovers: bool) -> Finding:
        critical = self.severity is RuleLevel.CRITICAL and self.remedy is not Remedy.RESTART_JOB
        occurrence = Occurrence(
            time,
            recovers,
            self.cleared_by,
            lasts=0.0 if critical or self.survives_reboot else float(self.lasts),
            fail_for=float(self.fail_for),
            survives_reboot=self.survives_reboot,
            maintenance_causes=self.maintenance_causes,
            culprit=self.culprit,
        )
        return Finding(
            subject,
            Outcome.FAIL if critical else Outcome.WARN,
            code,
            one_line(message),
            self.remedy,
            evidence[:MAX_EVIDENCE],
            shared=self.shared,
            secondary=self.secondary,
            occurrence=occurrence,
        )


class Xid(Meaning, frozen=True, kw_only=True):
    """One of NVIDIA's numbered errors."""

    by_text: bool = False
    """The line's text can change the meaning. Setting `severity` or `remedy` turns this off."""


class Rule(Meaning, frozen=True, kw_only=True):
    """One family of messages."""

    pattern: Patterns
    """Matches the start of a record's first line. A list means any of them."""
    subject: str = Subject.NODE
    """What it is about, such as `disk:{disk}`. It is `node` if the line lacks the group."""
    code: str = ""
    """The fault's code. By default the rule's name."""
    count: int = 1
    """It takes this many lines within `within`, for one subject. A line counts as its group `times`, if it has one."""
    within: Duration = Duration(600)
    """The window for `count`, by the records' own times."""
    apart: Duration = Duration(0)
    """Lines closer together than this count once. In a log without times, only repeats of a text count again."""
    per: str = ""
    """Counts apart for each value of this, such as `{cpu}`."""
    warn_early: bool = False
    """Fewer lines than `count` are a warning, where they would be nothing."""
    recovery: Patterns = Patterns()
    """A line that clears the fault. Without the subject's groups, it clears what the rule saw in the last minute."""
    recovery_within: Duration = Duration(0)
    """If set, `recovery` clears only a failure that began at most this long before it. It replaces the minute above."""
    then: Patterns = Patterns()
    """The rule applies only when this line follows within 10 s, in the same record or another."""
    until: Patterns = Patterns()
    """A line that ends the wait for `then`."""
    excuses: tuple[str, ...] = ()
    """For `lasts`, lines with these codes mean nothing if they have the same values in this pattern's groups."""
    counts_toward: tuple[str, ...] = ()
    """For "N callbacks suppressed": the group `times` is added to the next line with such a code, within 10 s."""
    also: bool = False
    """Later rules are tried too."""
    first: bool = False
    """It is tried before all rules without this key."""
    example: str = ""
    """A message that `pattern` must match, or the file is refused."""

    def subject_of(self, values: Mapping[str, str]) -> str | None:
        """The subject of a line with these groups, or None if the line does not name it."""
        known = all(name in values for name in _PLACEHOLDER.findall(self.subject))
        return Subject.parse(fill_in(self.subject, values)) if known else None

    def code_of(self, values: Mapping[str, str]) -> str:
        return as_code(fill_in(self.code, values))

    def verify(self) -> None:
        """Finds mistakes that involve several keys. It compiles the patterns, so built-in rules leave it to tests."""
        if not self.pattern:
            raise OptionError("pattern", "needs at least one pattern")
        if not 1 <= self.count <= MAX_COUNT:
            raise OptionError("count", f"must be from 1 to {MAX_COUNT}")
        if not self.message and self.severity is not RuleLevel.HARMLESS:
            raise OptionError("message", "this key is required")
        if self.until and not self.then:
            raise OptionError("until", "has no effect without `then`")
        if self.recovery_within and not self.recovery:
            raise OptionError("recovery_within", "has no effect without `recovery`")
        if self.counts_toward and not all(TIMES in group_names(each) for each in self.pattern):
            raise OptionError("counts_toward", f"the pattern has no group (?P<{TIMES}>...)")
        known = {FAILED_GPU}.union(*map(group_names, self.pattern + self.then))
        for key in ("subject", "code", "message", "per"):
            for name in set(_PLACEHOLDER.findall(getattr(self, key))) - known:
                raise OptionError(key, f"the pattern has no group (?P<{name}>...); {suggest(name, known)}")
        for key in ("subject", "code"):
            if not as_code(getattr(self, key)):
                raise OptionError(key, "needs a letter or a digit")
        if self.example and not any(compiled(each).match(self.example.encode()) for each in self.pattern):
            raise OptionError("example", "the pattern does not match the start of it")


def times_of(values: Mapping[str, str]) -> int:
    """How many errors a line with these groups stands for."""
    times = values.get(TIMES, "")
    return min(int(times), MAX_COUNT) if times.isascii() and times.isdigit() else 1


def fill_in(template: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda name: values.get(name[1], "?"), template)
