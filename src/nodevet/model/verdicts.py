"""The verdict, and the answers that follow from it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from nodevet.model.findings import CheckResult, Fault
from nodevet.model.holds import JobCount, Maintenance
from nodevet.model.words import Remedy, Severity, State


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


class Granted(Struct, frozen=True):
    """The answer yes, to a question such as whether work may start."""


class Refused(Struct, frozen=True):
    """The answer no, with the reason. It is false, so `if answer:` reads as "if granted"."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Decision = Granted | Refused
