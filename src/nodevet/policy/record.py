"""All that the policy knows of a node. The agent stores it as JSON, so a new field needs a default."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet.model import (
    AGENT,
    CheckResult,
    Device,
    Event,
    EventType,
    Fault,
    Maintenance,
    Occurrence,
    Outcome,
    Remedy,
    Severity,
    Silence,
    Spell,
)
from nodevet.policy.terms import Plan

MAX_SPELLS = 100  # that have ended


class Now(Struct, frozen=True):
    time: datetime  # can jump, so it only dates things and measures what outlasts a boot
    clock: float  # seconds; only goes forward within a boot
    boot_id: str
    uptime: float


class Suspicion(Struct, frozen=True):
    """A run of bad findings about one subject, which may not count yet."""

    subject: str
    severity: Severity
    since: datetime
    clock: float
    tries: int = 0
    excused: bool = False  # by the boot grace


class Result(Struct, frozen=True):
    """A check's latest try."""

    summary: CheckResult
    suspicions: tuple[Suspicion, ...] = ()
    job_errors: tuple[str, ...] = ()


class Case(Struct, frozen=True):
    """A fault, and how far its recovery has come."""

    fault: Fault
    passes: int = 0
    next_pass: float = 0.0  # by the clock: no pass counts sooner
    returns: int = 0  # how often it came back soon after clearing
    repairs: tuple[datetime, ...] = ()  # the resets and reboots that it has been through
    awaiting: dict[str, str] = {}  # after a repair: the checks that have yet to pass, and what each last said
    deep: bool = False  # those are the deep ones
    occurrence: Occurrence | None = None  # the latest, if the fault comes from a log or an event


class Past(Struct, frozen=True):
    """What is remembered of a fault that cleared."""

    cleared: datetime
    returns: int
    repairs: tuple[datetime, ...]


class Attempt(Struct, frozen=True):
    """A repair that the agent began."""

    time: datetime
    boot_id: str
    remedy: Remedy
    subject: str
    reason: str


class Record(Struct):
    boot_id: str = ""
    pending: bool = True
    cases: dict[str, Case] = {}  # by `key`
    pasts: dict[str, Past] = {}
    results: dict[str, Result] = {}  # by check; since this boot
    silences: dict[str, Silence] = {}
    devices: dict[str, Device] = {}  # by subject
    covers: dict[str, tuple[str, ...]] = {}  # by check: the subjects that it reports on
    noted: dict[str, datetime] = {}  # errors that have just been put into the history
    maintenance: Maintenance | None = None
    began: datetime | None = None  # nothing is known of the time before
    rebooted: datetime | None = None  # when the latest boot began, if we knew the one before
    spells: dict[str, Spell] = {}  # by `key`: the faults that stop work now
    ended_spells: tuple[Spell, ...] = ()
    earlier_spells: int = 0  # how many of those, from the first, ended in an earlier boot
    attempts: tuple[Attempt, ...] = ()
    epoch: datetime | None = None  # when the boot began, by the wall clock as it was last seen; it moves if that is set

    def durable(self) -> "Record":
        """Without what differs in every round of a healthy node, which therefore writes nothing."""
        results = {}
        for name, result in self.results.items():
            outcome = result.summary.outcome
            message = "" if outcome is Outcome.PASS else result.summary.message
            results[name] = replace(result, summary=CheckResult(name, outcome, message=message))
        return replace(self, results=results)


def key(check: str, subject: str, code: str) -> str:
    return f"{check} {code} {subject}"


class Change(NamedTuple):
    record: Record
    events: list[Event]


class Draft:
    """A copy of a record, for one policy function to work on."""

    def __init__(self, record: Record, plan: Plan, now: Now) -> None:
        fields: dict[str, Any] = {k: v.copy() if isinstance(v, dict) else v for k, v in asdict(record).items()}
        self.record = Record(**fields)
        self.plan = plan
        self.now = now
        self.events: list[Event] = []

    def cases(self) -> list[Case]:
        return list(self.record.cases.values())

    def put(self, case: Case) -> None:
        self.record.cases[key(case.fault.check, case.fault.subject, case.fault.code)] = case

    def drop(self, case: Case) -> str:
        name = key(case.fault.check, case.fault.subject, case.fault.code)
        del self.record.cases[name]
        return name

    def tell(self, kind: EventType, fault: Fault, message: str, by: str = AGENT, was: Severity | None = None) -> None:
        about = {name: getattr(fault, name) for name in ("check", "subject", "code", "severity", "scope", "remedy")}
        about |= {"shared": fault.shared, "silenced": fault.check in self.record.silences}
        about |= {"observed": self.plan.observes(fault.check), "was": None if was is fault.severity else was}
        self.note(kind, message, by=by, **about)

    def note(self, kind: EventType, message: str, **details: Any) -> None:
        self.events.append(Event(time=self.now.time, type=kind, message=message, **details))

    def change(self) -> Change:
        self._time_spells()
        return Change(self.record, self.events)

    def _time_spells(self) -> None:
        record, now = self.record, self.now.time
        record.began = record.began or now
        faults = {name: case.fault for name, case in record.cases.items() if case.fault.stops_work}
        faults = {n: f for n, f in faults.items() if not (self.plan.observes(f.check) or f.check in record.silences)}
        for name in [name for name in record.spells if name not in faults]:
            if len(record.ended_spells) >= MAX_SPELLS:
                record.earlier_spells = max(0, record.earlier_spells - 1)
            record.ended_spells = (*record.ended_spells[1 - MAX_SPELLS :], replace(record.spells.pop(name), until=now))
        for name, fault in faults.items():
            about = {name: getattr(fault, name) for name in Spell.__struct_fields__ if name not in ("since", "until")}
            # A fault's `since` is cut to the second, which must not make it overlap a job that ended before it.
            since = record.spells[name].since if name in record.spells else min(now, fault.since + timedelta(seconds=1))
            record.spells[name] = Spell(**about, since=since)
