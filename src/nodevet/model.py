"""The types that all of nodevet shares, as plain data. Their JSON is public interface."""

import re
from datetime import datetime
from enum import StrEnum
from os import PathLike
from typing import Literal

from msgspec import Struct

MAX_MESSAGE = 400
MAX_EVIDENCE = 4096
OPERATOR = "operator"  # the `check` of a fault that an operator reported
AGENT = "agent"  # the `check` of a warning about the agent itself
MIRROR_UNREAD = "mirror-unread"  # the code of the fault that stands until a configured mirror has been read
WITHDRAWN = "withdrawn"  # the code of the warning that stands from `nodevet withdraw` until the agent restarts
DEEP = "deep"
EVERY_QUICK = ("prolog", "epilog")
GROUPS = ("host", "storage", "network", "gpu", "logs", *EVERY_QUICK, DEEP)
# The NVIDIA driver's recovery actions that only a reset ends. 3 and 5 end by themselves.
ASK_FOR_RESET = (1, 4, 6)
PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.[0-7])?")


class Outcome(StrEnum):
    """What a check says about a subject, from best to worst."""

    SKIP = "skip"
    PASS = "pass"
    UNKNOWN = "unknown"
    WARN = "warn"
    FAIL = "fail"


class Severity(StrEnum):
    WARNING = "warning"
    CRITICAL = "critical"


class Scope(StrEnum):
    DEVICE = "device"
    NODE = "node"


class Remedy(StrEnum):
    """What mends a fault, from mildest to strongest."""

    NONE = "none"
    RESTART_JOB = "restart_job"
    INVESTIGATE = "investigate"
    RESET_GPU = "reset_gpu"
    REBOOT = "reboot"
    REPLACE = "replace"


class ClearsOn(StrEnum):
    """The evidence that clears a fault."""

    PASSES = "passes"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACEMENT = "replacement"
    VERIFICATION = "verification"  # repaired; now the subject's checks and the deep group must pass
    RECOVERY = "recovery"  # a line in the log that says so
    EXPIRY = "expiry"  # only a warning can
    OPERATOR = "operator"


class State(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    PENDING = "pending"
    UNHEALTHY = "unhealthy"


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"


class EventType(StrEnum):
    OPENED = "opened"
    CHANGED = "changed"
    CLEARED = "cleared"
    RETIRED = "retired"
    JOB_ERROR = "job_error"
    JOB = "job"  # a job's outcome, as its guard or its scheduler told it
    ACTION = "action"
    GAP = "gap"  # only on a stream: events after the cursor are no longer stored


class JobCountState(StrEnum):
    """What is known of the jobs on a node in maintenance. Only `idle` says that the work may begin."""

    IDLE = "idle"  # no job runs, and new ones are kept out
    RUNNING = "running"
    COUNTING = "counting"  # there is no count yet that can be believed
    ADMITTING = "admitting"  # this maintenance keeps no job out
    UNKNOWN = "unknown"  # the scheduler or the node can't be read now
    UNSUPPORTED = "unsupported"  # the agent or the hub is too old to count


class Culprit(StrEnum):
    NODE = "node"
    SHARED = "shared"  # something that other nodes use too
    JOB = "job"
    UNKNOWN = "unknown"


class Abilities(Struct, frozen=True, kw_only=True):
    """What can be done with a subject. The policy asks this, and never what kind of thing the subject is."""

    allocatable: bool = False  # schedulers hand it out alone, so its fault stops only the work that uses it
    resettable: bool = False  # `repair.reset_command` can reset it, with no reboot
    identifiable: bool = False  # its check lists each slot with a UUID, which tells the device from its replacement


class DeviceKind(Struct, frozen=True):
    """A kind of hardware that sits in slots. A device's subject is the kind's key, a colon, and the slot."""

    name: str  # for messages
    slot: re.Pattern[str]
    slot_help: str  # completes "give ..."
    abilities: Abilities = Abilities()


DEVICE_KINDS = {
    "gpu": DeviceKind(
        "GPU",
        PCI_ADDRESS,
        "its PCI address, as in gpu:0000:3b:00",
        Abilities(allocatable=True, resettable=True, identifiable=True),
    ),
    "ib": DeviceKind("InfiniBand port", re.compile(r".*"), "its adapter and number, as in ib:mlx5_0/1"),
}


class Subject:
    """Spells and reads subjects: the strings that say what a finding is about."""

    NODE = "node"

    @staticmethod
    def mount(path: str | PathLike[str]) -> str:
        return f"mount:{path}"

    @staticmethod
    def gpu(address: str) -> str:
        """The subject of the GPU in a PCI slot: both `00000000:3B:00.0` and `3b:00` give `gpu:0000:3b:00`."""
        match = PCI_ADDRESS.fullmatch(address.lower())
        if not match:
            return f"gpu:{address}"
        return f"gpu:{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}"

    @staticmethod
    def device_kind(subject: str) -> DeviceKind | None:
        """The kind of device that the subject is, or None if it names no slot of a known kind."""
        key, colon, slot = subject.partition(":")
        kind = DEVICE_KINDS.get(key)
        return kind if kind and colon and kind.slot.fullmatch(slot) else None

    @staticmethod
    def abilities(subject: str) -> Abilities:
        kind = Subject.device_kind(subject)
        return kind.abilities if kind else Abilities()

    @staticmethod
    def is_gpu(subject: str) -> bool:
        return Subject.device_kind(subject) is DEVICE_KINDS["gpu"]

    @staticmethod
    def parse(text: str) -> str:
        """The usual spelling of a subject that a person or a script wrote."""
        text = one_line(text)
        kind, colon, name = text.partition(":")
        return Subject.gpu(name) if colon and kind.lower() == "gpu" else text


class Device(Struct, frozen=True):
    """The hardware that sits in a subject's slot."""

    uuid: str
    index: int | None = None
    product: str = ""
    serial: str = ""
    slot: str = ""  # as the chassis or the board labels it
    vbios: str = ""
    aliases: tuple[str, ...] = ()  # other names that a job may have for it: its device node, its MIG devices


class Occurrence(Struct, frozen=True):
    """Marks a finding as something that happened once, such as a log line, and not a condition that can be polled.

    It counts at once, unless it can pass by itself. A reboot clears it, unless its remedy is `replace`.
    """

    time: datetime
    recovers: bool = False  # a later occurrence with the outcome `pass` and the same subject and code clears it
    cleared_by: str = ""  # passes of the check with this name clear it
    lasts: float = 0.0  # a warning expires after this many seconds with no repeat
    unconfirmed: bool = False  # a failure that a reset may have mended since; a warning until another check agrees
    fail_for: float = 0.0  # a failure that can pass by itself counts only after this many seconds
    survives_reboot: bool = False  # damage to a disk or to its data
    maintenance_causes: bool = False  # planned work does this to healthy hardware, so maintenance excuses it
    culprit: Culprit = Culprit.JOB  # whose fault it is if it ends a job, although it opens no critical fault
    job_causes: tuple[str, ...] = ()  # just after a job's error with one of these codes, it is that job's doing


class Finding(Struct, frozen=True):
    """One observation of one subject."""

    subject: str
    outcome: Outcome
    code: str = ""
    message: str = ""
    remedy: Remedy = Remedy.NONE
    evidence: str = ""
    shared: bool = False
    device: Device | None = None
    occurrence: Occurrence | None = None
    secondary: bool = False  # usually follows from another error, which is then shown first
    reset: bool = False  # proof that the subject has just been reset
    lost: bool = False  # the subject lacks what it once had, which `clear --forget` accepts
    unusual: bool = False  # with `lost`: it lacks what its siblings have, whatever it had before
    lets_jobs_finish: bool = False  # work that runs is safe until the repair, so the remedy doesn't evict it


class Fault(Struct, frozen=True, kw_only=True):
    """An open problem."""

    check: str
    subject: str
    code: str
    severity: Severity
    scope: Scope
    remedy: Remedy
    message: str
    since: datetime
    clears_on: ClearsOn
    recovery: str = ""  # `clears_on` as a sentence, with the progress so far
    shared: bool = False
    observed: bool = False
    silenced: bool = False
    secondary: bool = False
    evicts: bool = False  # while it stops work, a scheduler whose `evict` is on takes running work away too
    uuid: str = ""
    evidence: str = ""

    @property
    def stops_work(self) -> bool:
        return self.severity is Severity.CRITICAL and not (self.observed or self.silenced)

    @property
    def lets_jobs_finish(self) -> bool:
        """Whether work that runs should be left to end: it is as bad elsewhere, or the repair can wait."""
        return self.shared or (self.remedy in (Remedy.RESET_GPU, Remedy.REPLACE) and not self.evicts)


class CheckResult(Struct, frozen=True):
    name: str
    outcome: Outcome
    duration_ms: float = 0.0
    message: str = ""
    deep: bool = False


class Silence(Struct, frozen=True):
    """An operator's order to ignore a check's faults for a time."""

    check: str
    until: datetime
    by: str = ""
    reason: str = ""


class Gpu(Struct, frozen=True):
    """A GPU as the verdict shows it."""

    subject: str
    state: State
    uuid: str = ""
    index: int | None = None
    product: str = ""
    serial: str = ""
    slot: str = ""
    vbios: str = ""
    aliases: tuple[str, ...] = ()


class Maintenance(Struct, frozen=True):
    until: datetime
    by: str = ""
    reason: str = ""
    admits_jobs: bool = False  # the scheduler has reserved the node, and starts only the jobs of that work


class JobCount(Struct, frozen=True, kw_only=True):
    """The jobs that still run on a node in maintenance."""

    state: JobCountState = JobCountState.COUNTING
    count: int | None = None  # 0 only if the node is idle; None if the number is not known
    counted: str = ""  # which jobs were looked for
    reason: str = ""  # for the state, where the count doesn't explain it

    @property
    def sentence(self) -> str:
        if self.state is JobCountState.IDLE:
            words = "no job runs"
        elif self.count:
            words = "1 job still runs" if self.count == 1 else f"{self.count} jobs still run"
        elif self.state is JobCountState.RUNNING:
            words = "jobs still run"
        else:
            words = "jobs may still start" if self.state is JobCountState.ADMITTING else "the number of jobs is unknown"
        notes = "; ".join(filter(None, (self.reason, self.counted and f"counting {self.counted}")))
        return f"{words} ({notes})" if notes else words

    @staticmethod
    def of(count: int, counted: str, *, kept_out: bool) -> "JobCount":
        """A count that was made. 0 means nothing unless new jobs were `kept_out` before it."""
        if not (count or kept_out):
            return JobCount(counted=counted, reason="the scheduler does not keep new jobs out yet")
        return JobCount(state=JobCountState.RUNNING if count else JobCountState.IDLE, count=count, counted=counted)

    @staticmethod
    def unknown(counted: str, reason: str) -> "JobCount":
        return JobCount(state=JobCountState.UNKNOWN, counted=counted, reason=one_line(reason))

    @staticmethod
    def unsupported(service: str) -> "JobCount":
        return JobCount(state=JobCountState.UNSUPPORTED, reason=f"the {service} is too old to count jobs")


class Verdict(Struct, frozen=True, kw_only=True):
    """Whether work may start on the node, and if not, why, and what mends it."""

    schema: int = 1
    node: str
    state: State
    remedy: Remedy = Remedy.NONE
    reason: str = ""
    would_be: State | None = None  # the state without observe mode, where that differs
    faults: tuple[Fault, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    waiting_for: tuple[str, ...] = ()  # the checks that keep the node pending
    silences: tuple[Silence, ...] = ()
    maintenance: Maintenance | None = None
    reload_error: str = ""  # why the agent runs on an older configuration than its files hold
    repair: str = ""  # what the repair loop is doing, or waiting for
    jobs: JobCount | None = None  # only in maintenance

    @property
    def would_drain(self) -> bool:
        """Whether only observe mode lets work start here."""
        return self.state in (State.HEALTHY, State.DEGRADED) and self.would_be in (State.PENDING, State.UNHEALTHY)

    @property
    def observed_faults(self) -> list[Fault]:
        """The faults that would stop work without observe mode."""
        return [f for f in self.faults if f.observed and f.severity is Severity.CRITICAL and not f.silenced]


class Event(Struct, frozen=True, kw_only=True):
    """One line of history. `id` rises by one with each event, and is the cursor of a stream."""

    schema: int = 1
    id: int = 0
    time: datetime
    type: EventType
    message: str
    check: str = ""
    subject: str = ""
    code: str = ""
    severity: Severity | None = None
    scope: Scope | None = None
    remedy: Remedy = Remedy.NONE
    was: Severity | None = None  # for a change that made a fault graver: its severity before
    shared: bool = False
    observed: bool = False
    silenced: bool = False
    by: str = AGENT
    job: str = ""
    user: str = ""  # whose job it was
    status: int | None = None
    culprit: Culprit | None = None


class Spell(Struct, frozen=True, kw_only=True):
    """A span of time in which a fault stood, or the moment of an error that ends a job."""

    check: str
    subject: str
    code: str
    scope: Scope
    message: str
    shared: bool = False
    secondary: bool = False
    observed: bool = False  # so the guard leaves the job's status as it is
    since: datetime
    until: datetime | None = None


class Blame(Struct, frozen=True, kw_only=True):
    """Whose fault it was that a job failed."""

    schema: int = 1
    node: str
    culprit: Culprit
    reason: str
    faults: tuple[Spell, ...] = ()
    nodes: tuple[str, ...] = ()  # those at fault
    suspects: tuple[str, ...] = ()  # those with weaker evidence against them

    @property
    def sentence(self) -> str:
        if self.culprit is Culprit.UNKNOWN:
            return f"cannot tell whether the node is at fault: {self.reason}"
        return f"the node is {'not at' if self.culprit is Culprit.JOB else 'at'} fault: {self.reason}"


class Granted(Struct, frozen=True):
    """The answer yes, to a question such as whether work may start."""


class Refused(Struct, frozen=True):
    """The answer no, with the reason. It is false, so `if answer:` reads as "if granted"."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Decision = Granted | Refused


def format_utc(time: datetime) -> str:
    """Formats a time in UTC for a message."""
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


def one_line(text: str, limit: int = MAX_MESSAGE) -> str:
    """Makes foreign text safe for a terminal, a log line and a drain reason."""
    text = text[: limit * 8]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in _ESCAPES.sub("", text))
    text = text.strip()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def as_code(text: str) -> str:
    """Turns foreign text into a fault code: lower case, with no spaces."""
    return re.sub(r"[^a-z0-9_.]+", "-", text[:256].lower()).strip("-")[:64]
