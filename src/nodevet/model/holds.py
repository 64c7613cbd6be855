"""Claims on a node that keep new work out, and the count of the jobs that they wait for."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from nodevet.model.text import format_utc, one_line

HELD = "held for a "  # a gate's reason begins so if a test or a repair keeps the work out


class HoldKind(StrEnum):
    MAINTENANCE = "maintenance"
    REPAIR = "repair"
    TEST = "test"


class Hold(Struct, frozen=True, kw_only=True):
    """A claim on the node or on some of its devices. It keeps new work out, and ends by itself."""

    kind: HoldKind
    until: datetime
    by: str = ""
    reason: str = ""
    subjects: tuple[str, ...] = ()  # none means the whole node
    admits_jobs: bool = False  # a scheduler's reservation, or a test that gives way to any job
    waiting: bool = False  # for the jobs to end

    @property
    def summary(self) -> str:
        """What a scheduler shows of a test's or a repair's hold. A renewal doesn't change it."""
        return f"{HELD}{self.kind}"

    @property
    def sentence(self) -> str:
        """The summary with the devices and the end, but without the owner's note."""
        return (
            f"{self.summary}{' of ' if self.subjects else ''}{', '.join(self.subjects)} until {format_utc(self.until)}"
        )


class JobCountState(StrEnum):
    """What is known of the jobs on a node under a hold. Only `idle` says that the work may begin."""

    IDLE = "idle"  # no job runs, and new ones are kept out
    RUNNING = "running"
    COUNTING = "counting"  # there is no count yet that can be believed
    ADMITTING = "admitting"  # this hold keeps no job out
    UNKNOWN = "unknown"  # the scheduler or the node can't be read now
    UNSUPPORTED = "unsupported"  # the agent or the hub is too old to count


class Maintenance(Struct, frozen=True):
    """The hold of the kind maintenance, as the verdict has shown it since 0.1.0."""

    until: datetime
    by: str = ""
    reason: str = ""
    admits_jobs: bool = False  # the scheduler has reserved the node, and starts only the jobs of that work


class JobCount(Struct, frozen=True, kw_only=True):
    """The jobs that still run on a node under a hold."""

    state: JobCountState = JobCountState.COUNTING
    count: int | None = None  # in a verdict, 0 only if the node is idle; None if the number is not known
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

    def as_shown(self, *, admitting: bool = False, reason: str = "this hold keeps no job out") -> "JobCount":
        """The count for the verdict, in which 0 must mean that the node is idle."""
        if admitting:
            return replace(self, state=JobCountState.ADMITTING, count=self.count or None, reason=reason)
        return self if self.state is JobCountState.IDLE else replace(self, count=self.count or None)

    @staticmethod
    def of(count: int, counted: str, *, kept_out: bool) -> "JobCount":
        """A count that was made. 0 means nothing unless new jobs were `kept_out` before it."""
        if not (count or kept_out):
            return JobCount(count=0, counted=counted, reason="the scheduler does not keep new jobs out yet")
        return JobCount(state=JobCountState.RUNNING if count else JobCountState.IDLE, count=count, counted=counted)

    @staticmethod
    def unknown(counted: str, reason: str) -> "JobCount":
        return JobCount(state=JobCountState.UNKNOWN, counted=counted, reason=one_line(reason))

    @staticmethod
    def unsupported(service: str) -> "JobCount":
        return JobCount(state=JobCountState.UNSUPPORTED, reason=f"the {service} is too old to count jobs")
