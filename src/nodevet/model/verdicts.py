"""The verdict, and the answers that follow from it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from nodevet.model.findings import CheckResult, Fault
from nodevet.model.holds import Hold, HoldKind, JobCount, Maintenance
from nodevet.model.text import as_code
from nodevet.model.words import Remedy, Severity, State

# Clients of 0.1.0 know no holds. If a GPU's fault makes the node unhealthy, only `waiting_for` keeps them out.
HOLD_IN_WAITING_FOR = "the end of a hold"
KEPT_IN = "; kept in service: "  # in a capped node's `reason`, between its fault's message and the hub's reason


class Silence(Struct, frozen=True):
    """An operator's order to ignore a check's faults for a time: all, or those with this code and subject."""

    check: str
    until: datetime
    by: str = ""
    reason: str = ""
    code: str = ""
    subject: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.check, self.code, self.subject

    @property
    def is_whole(self) -> bool:
        return not (self.code or self.subject)

    @property
    def what(self) -> str:
        """What is ignored, in words, such as `xid-119 of kernel on gpu:0000:3b:00`."""
        return f"{self.code}{self.code and ' of '}{self.check}{self.subject and ' on '}{self.subject}"

    def covers(self, check: str, subject: str, code: str, *, logged: bool = True) -> bool:
        """Whether it ignores this fault. An Xid that was `logged` is one error, in the kernel's log and in NVML."""
        same_check = check == self.check or (logged and self.code.startswith("xid-"))
        return same_check and self.subject in ("", subject) and self.code in ("", as_code(code).replace("_", "-"))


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


class Verdict(Struct, frozen=True, kw_only=True):
    """Whether work may start on the node, and if not, why, and what mends it."""

    schema: int = 1
    node: str
    state: State
    remedy: Remedy = Remedy.NONE
    reason: str = ""
    would_be: State | None = None  # the state without observe mode and `max_out`, where that differs
    faults: tuple[Fault, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    waiting_for: tuple[str, ...] = ()  # the checks that keep the node pending
    silences: tuple[Silence, ...] = ()
    maintenance: Maintenance | None = None
    reload_error: str = ""  # why the agent runs on an older configuration than its files hold
    repair: str = ""  # what the repair loop is doing, or waiting for
    jobs: JobCount | None = None  # only under a hold
    holds: tuple[Hold, ...] = ()  # that of `maintenance` too

    @property
    def closing_hold(self) -> Hold | None:
        """The hold of a test or a repair, if it keeps new work out."""
        return next((h for h in self.holds if h.kind is not HoldKind.MAINTENANCE and not h.admits_jobs), None)

    @property
    def starting(self) -> bool:
        """Whether checks have yet to report, since a boot or a maintenance."""
        return any(name != HOLD_IN_WAITING_FOR for name in self.waiting_for)

    @property
    def would_drain(self) -> bool:
        """Whether only observe mode lets work start here."""
        is_in = self.state in (State.HEALTHY, State.DEGRADED)
        return is_in and self.would_be in (State.PENDING, State.UNHEALTHY) and not self.is_capped

    @property
    def is_capped(self) -> bool:
        """Whether only the hub's `max_out` lets work start here."""
        return self.state is State.DEGRADED and any(fault.capped for fault in self.faults)

    @property
    def observed_faults(self) -> list[Fault]:
        """The faults that would stop work without observe mode."""
        return [f for f in self.faults if f.observed and f.severity is Severity.CRITICAL and not f.silenced]


class Granted(Struct, frozen=True):
    """The answer yes, to a question such as whether work may start."""


class Refused(Struct, frozen=True):
    """The answer no, with the reason. It is false, so `if answer:` reads as "if granted"."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Decision = Granted | Refused
