"""What checks observe, and the faults that follow from it."""

from datetime import datetime

from msgspec import Struct

from nodevet.model.devices import Device
from nodevet.model.measurements import Measurement
from nodevet.model.words import ClearsOn, Culprit, Outcome, Remedy, Scope, Severity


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
    measurements: tuple[Measurement, ...] = ()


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
    capped: bool = False  # it would stop work, but too many of the fleet's nodes are out
    cappable: bool | None = None  # the hub's `max_out` applies to it; None from an agent that knows no cap
    secondary: bool = False
    evicts: bool = False  # while it stops work, a scheduler whose `evict` is on takes running work away too
    uuid: str = ""
    evidence: str = ""

    @property
    def stops_work(self) -> bool:
        return self.severity is Severity.CRITICAL and not (self.observed or self.silenced or self.capped)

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
