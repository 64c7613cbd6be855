"""The facts that the policy keeps of a node: what was seen, and what was done about it.

What a fault does is not among them; `effect.py` works that out. The agent stores the record as JSON, so a new field
needs a default.
"""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodevet.model import (
    CheckResult,
    Device,
    Event,
    Finding,
    Hold,
    HoldKind,
    Maintenance,
    Outcome,
    Remedy,
    Silence,
    Spell,
)
from nodevet.policy.plan import KnownCheck


class Now(Struct, frozen=True):
    """The clocks and the boot id at one moment."""

    time: datetime  # can jump, so it only dates things and measures what outlasts a boot
    clock: float  # seconds; only goes forward within a boot
    boot_id: str
    uptime: float


class FailureStreak(Struct, frozen=True):
    """A run of bad findings about one subject, which may not count yet."""

    subject: str
    outcome: Outcome
    since: datetime
    clock: float
    tries: int = 0
    excused: bool = False  # by the boot grace


class LatestResult(Struct, frozen=True):
    """A check's latest try."""

    summary: CheckResult
    streaks: tuple[FailureStreak, ...] = ()
    job_errors: tuple[str, ...] = ()


class StoredFinding(Struct, frozen=True, omit_defaults=True):
    """The worst that one check has seen of a fault, as the check gave it."""

    finding: Finding
    since: datetime
    waiting_since: float | None = None  # by the clock: a failure in a log that has not lasted long enough to count
    retired: bool = False  # its check was removed, and only that check could have cleared it

    @property
    def counts(self) -> bool:
        return self.waiting_since is None and not self.retired


class TrackedFault(Struct, frozen=True, omit_defaults=True):
    """Something that is wrong with a subject, who saw it, and how far its recovery has come."""

    subject: str
    code: str
    findings: dict[str, StoredFinding]  # by check. Several checks can see one occurrence, such as an Xid
    uuid: str = ""  # of the device that had it
    boot_id: str = ""  # in which it was last seen
    passes: int = 0
    next_pass: float = 0.0  # by the clock: no pass counts sooner
    returns: int = 0  # how often it came back soon after clearing
    repairs: tuple[datetime, ...] = ()  # the resets and reboots that it has been through
    outlived_repairs: bool = False  # it came back after too many of those
    repaired: bool = False
    awaiting: dict[str, str] = {}  # after a repair: the checks that have yet to pass, and what each last said
    deep: bool = False  # those are the deep ones
    by_order: bool = False  # an operator said that it was mended, so the tests verify even a warning
    tested: dict[str, Outcome] = {}  # of a warning that asks for a test: what each test has said since

    @property
    def key(self) -> str:
        check, stored = next(iter(self.findings.items()))
        return key_of(check, stored.finding)

    @property
    def polled(self) -> bool:
        """Whether it is a condition that a check finds again, and not something that happened once."""
        return not any(stored.finding.occurrence for stored in self.findings.values())

    def matches(self, words: tuple[str, ...]) -> bool:
        return {*self.findings, self.subject, self.code}.issuperset(words)


class ClearedFault(Struct, frozen=True, omit_defaults=True):
    """What is remembered of a fault that cleared."""

    cleared: datetime
    returns: int = 0
    repairs: tuple[datetime, ...] = ()
    by_operator: bool = False
    moment: Now | None = None  # of a fault from a log: its earlier lines in that boot open nothing


class KnownPart(Struct, frozen=True, omit_defaults=True):
    """Where a check last saw a part, and its serial number."""

    subject: str
    serial: str = ""


class AttemptStage(StrEnum):
    UNKNOWN = "unknown"  # 0.1.0 also stored the resets that were refused
    BEGUN = "begun"
    ENDED = "ended"  # it worked or failed


class RepairAttempt(Struct, frozen=True):
    """A repair that the agent began."""

    time: datetime
    boot_id: str
    remedy: Remedy
    subject: str
    reason: str
    stage: AttemptStage = AttemptStage.UNKNOWN


class SpellKind(StrEnum):
    """What a spell means for a job that failed in it."""

    CRITICAL = "critical"  # a critical fault, also one that is only observed. It is blamed
    MOMENT = "moment"  # an error that ends a job and leaves the node in. It is blamed
    SUSPECT = "suspect"  # an error that may end a job. With this and the next two, nobody is blamed
    SILENCED = "silenced"
    LOWERED = "lowered"  # a failure that no job causes, and that the site has made a warning
    MILD = "mild"  # any other failure that only warns. It is mentioned


class StoredSpell(Spell, frozen=True, kw_only=True):
    """A spell as the record keeps it. Its `observed` is not kept, but worked out for each answer."""

    kind: SpellKind = SpellKind.CRITICAL


class GapCause(StrEnum):
    REBOOT = "reboot"
    AGENT_AWAY = "agent_away"
    MAINTENANCE = "maintenance"
    CHECK_UNKNOWN = "check_unknown"
    FORGOTTEN = "forgotten"  # past a limit, or written by a release that kept less


class Gap(Struct, frozen=True, omit_defaults=True):
    """A span of time in which a fault could have gone unseen."""

    cause: GapCause
    since: datetime
    until: datetime | None
    boot_id: str  # by whose clock `until` and `booted` are
    check: str = ""
    booted: datetime | None = None  # of a reboot
    stopped: bool = False  # the agent was stopped cleanly before that reboot


class CapStage(StrEnum):
    NO_FAULT = "no_fault"  # none that would stop work
    ASKING = "asking"  # the node stays in until the hub has answered
    CAPPED = "capped"
    OUT = "out"


class Cap(Struct, frozen=True, omit_defaults=True):
    """Where the node stands with the hub's `max_out`."""

    patience: float = 0.0  # seconds that a capped node waits for a hub that is away; 0 if the hub has no cap
    stage: CapStage = CapStage.NO_FAULT
    reason: str = ""  # why the hub keeps the node in

    @property
    def keeps_in(self) -> bool:
        return self.stage in (CapStage.ASKING, CapStage.CAPPED)


class Record(Struct):
    """All that the policy knows of a node."""

    boot_id: str = ""
    pending: bool = True
    faults: dict[str, TrackedFault] = {}  # by `key_of`
    cleared: dict[str, ClearedFault] = {}  # likewise
    condemned: dict[str, tuple[TrackedFault, ...]] = {}  # by UUID: the faults of devices that have left their slots
    checks: dict[str, KnownCheck] = {}  # as last configured, so that a change can be noticed
    removed_checks: dict[str, KnownCheck] = {}
    renamed: dict[str, str] = {}  # from a check's former name, which a kernel rule may still use
    results: dict[str, LatestResult] = {}  # by check; since this boot
    silences: dict[str, Silence] = {}  # of whole checks
    fault_silences: tuple[Silence, ...] = ()  # of a code or a subject; apart, so that 0.1.0 never widens one
    devices: dict[str, Device] = {}  # by subject
    unseen_devices: tuple[str, ...] = ()  # those subjects that no check has identified since this boot
    parts: dict[str, dict[str, KnownPart]] = {}  # by check and UUID: each part that it has seen, until it is replaced
    last_tested: dict[str, datetime] = {}  # by test: when it last ran to its end, on the whole node
    covers: dict[str, tuple[str, ...]] = {}  # by check: the subjects that it reports on
    noted: dict[str, datetime] = {}  # errors that have just been put into the history
    holds: tuple[Hold, ...] = ()  # at most one of each kind
    maintenance_ended: datetime | None = None
    began: datetime | None = None  # nothing is known of the time before
    rebooted: datetime | None = None  # when the latest boot began, if we knew the one before
    spells: dict[str, StoredSpell] = {}  # by `key_of`: of the failures that stand now
    ended_spells: tuple[StoredSpell, ...] = ()
    earlier_spells: int = 0  # how many of those, from the first, ended in an earlier boot
    gaps: tuple[Gap, ...] = ()
    open_gaps: dict[str, Gap] = {}  # by check, and "" for maintenance
    watched_until: float | None = None  # by the clock: the agent's last event, or its stop
    stopped: bool = False  # it was its stop
    attempts: tuple[RepairAttempt, ...] = ()
    cap: Cap = Cap()
    epoch: datetime | None = None  # when the boot began, by the wall clock as it was last seen; it moves if that is set

    @property
    def maintenance(self) -> Maintenance | None:
        hold = self.find_hold(HoldKind.MAINTENANCE)
        return Maintenance(hold.until, hold.by, hold.reason, hold.admits_jobs) if hold else None

    @property
    def work_hold(self) -> Hold | None:
        """The hold of a test or of a repair. They exclude each other."""
        return next((hold for hold in self.holds if hold.kind is not HoldKind.MAINTENANCE), None)

    def find_hold(self, kind: HoldKind) -> Hold | None:
        return next((hold for hold in self.holds if hold.kind is kind), None)

    def put_hold(self, hold: Hold) -> None:
        others = (each for each in self.holds if each.kind is not hold.kind)
        self.holds = tuple(sorted((*others, hold), key=lambda each: each.kind))

    def drop_hold(self, kind: HoldKind) -> None:
        self.holds = tuple(hold for hold in self.holds if hold.kind is not kind)

    @property
    def all_silences(self) -> tuple[Silence, ...]:
        return (*self.silences.values(), *self.fault_silences)

    def is_silenced(self, check: str, finding: Finding) -> bool:
        about, logged = (check, finding.subject, finding.code), bool(finding.occurrence)
        return check in self.silences or any(each.covers(*about, logged=logged) for each in self.fault_silences)

    def put_silence(self, silence: Silence) -> None:
        if silence.is_whole:
            self.silences[silence.check] = silence
        else:
            self.drop_silence(silence)
            self.fault_silences += (silence,)

    def drop_silence(self, silence: Silence) -> None:
        if silence.is_whole:
            del self.silences[silence.check]
        else:
            self.fault_silences = tuple(each for each in self.fault_silences if each.key != silence.key)

    def findings_of(self, check: str) -> list[StoredFinding]:
        return [tracked.findings[check] for tracked in self.faults.values() if check in tracked.findings]

    def durable(self) -> "Record":
        """The record without what differs in every round, so that a healthy node writes nothing."""
        results = {}
        for name, result in self.results.items():
            outcome = result.summary.outcome
            message = "" if outcome is Outcome.PASS else result.summary.message
            results[name] = replace(result, summary=CheckResult(name, outcome, message=message))
        return replace(self, results=results)


def key(check: str, subject: str, code: str) -> str:
    return f"{check} {code} {subject}"


def key_of(check: str, finding: Finding) -> str:
    """The name of the fault that a finding is about. An occurrence is the same fault whichever check sees it."""
    return key("" if finding.occurrence else check, finding.subject, finding.code)


class RecordChange(NamedTuple):
    """What a policy function returns: the new record, and its events."""

    record: Record
    events: list[Event]
