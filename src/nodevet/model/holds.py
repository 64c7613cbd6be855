"""Claims on a node that keep new work out, and the count of the jobs that they wait for."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from nodevet.model.text import one_line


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


class JobCountState(StrEnum):
    """What is known of the jobs on a node in maintenance. Only `idle` says that the work may begin."""

    IDLE = "idle"  # no job runs, and new ones are kept out
    RUNNING = "running"
    COUNTING = "counting"  # there is no count yet that can be believed
    ADMITTING = "admitting"  # this maintenance keeps no job out
    UNKNOWN = "unknown"  # the scheduler or the node can't be read now
    UNSUPPORTED = "unsupported"  # the agent or the hub is too old to count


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
