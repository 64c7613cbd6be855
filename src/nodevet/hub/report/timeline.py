"""Replays one node's marks, and gives each moment in which it was out to one cause."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter

from msgspec import Struct

from nodevet.api.fleet import SILENT
from nodevet.hub.report.marks import JobFate, Mark, MarkKind, Trait
from nodevet.model import Silence, Subject

FOREVER = 1e18
ALL = -1  # of a node's GPUs
FAULT, MAINTENANCE, STARTING = "fault", "maintenance", "starting"
PLANNED = MAINTENANCE, "test"
_CRITICAL, _OBSERVED, _SILENCED, _DEVICE, _WORSENED, _CAPPED = map(int, Trait)
_ASKS_FOR = 3.0  # seconds, at most
FaultKey = tuple[str, str, str]
SilenceKey = tuple[str, str, str]  # check, code and subject


class Span(Struct, array_like=True, gc=False):
    """A time in which one cause kept work from a node, or from some of its GPUs."""

    start: float
    end: float
    kind: str
    cause: str
    has_node: bool  # the node's hours go to this cause
    gpus: int  # that go to this cause, or `ALL` that no other has
    others: int  # the GPUs that go to other causes meanwhile
    strands: bool  # the remaining GPUs are sound, and idle only if the scheduler drains whole nodes


class Outage(Struct, array_like=True, gc=False):
    """A time in which a node had at least one fault that stopped work."""

    start: float
    end: float
    cause: str  # the first
    repaired: bool = False  # else it is open, or its last fault was only set aside


class Timeline(Struct, array_like=True):
    """All that the report needs to know of one node's history."""

    spans: list[Span] = []
    outages: list[Outage] = []
    absences: list[tuple[float, float]] = []  # from `fleet forget` until the node came back
    jobs: list[tuple[float, JobFate, str]] = []
    gaps: list[float] = []  # when events were found missing
    first: float = FOREVER
    gpus: int = 0  # that faults have named
    standing: list[str] = []  # the causes that keep work out after the last mark


@dataclass(slots=True)
class OpenFault:
    """A critical fault, which may or may not stop work."""

    mark: Mark  # its latest
    cause: str
    check: str
    observed: bool
    silenced: bool
    capped: bool
    since: float = 0.0  # when it began to stop work

    @property
    def stops_work(self) -> bool:
        return not (self.observed or self.silenced or self.capped)


def fault_key(check: str, subject: str, code: str) -> FaultKey:
    """An Xid is one fault, whichever check sees it."""
    return "" if code.startswith("xid-") else check, subject, code


class Replay:
    """One node's state, as its marks change it."""

    def __init__(self, marks: Sequence[Mark], until: float = FOREVER) -> None:
        """Applies the marks, which must be sorted, and then what runs out before `until`."""
        self.timeline = Timeline(first=marks[0].time if marks else FOREVER)
        self.faults: dict[FaultKey, OpenFault] = {}
        self.idle_at: list[float] = []  # the moments after which nothing was open
        self._silences: dict[SilenceKey, float] = {}  # until when
        self._maintenance: Mark | None = None
        self._maintenance_since = 0.0
        self._hold: Mark | None = None
        self._pending = ""  # the cause for which the node waits for its checks
        self._silent = False
        self._forgotten: float | None = None
        self._just_cleared = False
        self._outage: Outage | None = None
        self._spans: list[Span] = []  # those that have not ended
        self._shares: list[tuple[str, str, bool, int, int, bool]] = []  # and their fields after the times
        self._gpus: set[str] = set()
        self._next_expiry = FOREVER
        # Without a later pass, nothing shows that the node waited for its checks.
        self._last_pass = next((mark.time for mark in reversed(marks) if mark.does is MarkKind.FIRST_PASS), 0.0)
        self._caps = [mark.time for mark in marks if mark.does is MarkKind.CAP]
        # A fault that is cleared and opened again in one step has not been repaired.
        for time, together in itertools.groupby(marks, attrgetter("time")):
            if self._next_expiry < time:
                self._expire(time)
            for mark in together:
                self._apply(mark)
            if self._next_expiry == time:
                self._run_out(time)
            self._settle(time)
        self.timeline.standing = self._standing()
        self._expire(until)
        self.timeline.gpus = len(self._gpus)
        if self._forgotten is not None:
            self.timeline.absences.append((self._forgotten, FOREVER))

    def _standing(self) -> list[str]:
        causes = [" ".join(key) for key, fault in self.faults.items() if fault.stops_work]
        causes += [SILENT] * self._silent + [MAINTENANCE] * bool(self._maintenance and not self._maintenance.name)
        return sorted([*causes, self._hold.name] if self._hold else causes)

    def _apply(self, mark: Mark) -> None:
        if self._forgotten is not None and mark.does is not MarkKind.FORGET:
            self.timeline.absences.append((self._forgotten, mark.time))
            self._forgotten = None
        if change := _CHANGES.get(mark.does):
            change(self, mark)

    def _put_fault(self, mark: Mark) -> None:
        key, traits = fault_key(mark.check, mark.subject, mark.code), mark.detail
        old = self.faults.get(key)
        if old and old.check != mark.check and mark.does is MarkKind.OPEN and traits & _OBSERVED:
            return  # in 0.1.0, an observed check had a fault of its own for the same Xid
        if not traits & _CRITICAL:
            self.faults.pop(key, None)
            return
        cause, since = (old.cause, old.since) if old else (mark.name, 0.0)
        observed, silenced = bool(traits & _OBSERVED), bool(traits & _SILENCED)
        self.faults[key] = OpenFault(mark, cause, mark.check, observed, silenced, self._is_capped(mark), since)
        if traits & _DEVICE and Subject.is_gpu(mark.subject):
            self._gpus.add(mark.subject)

    def _is_capped(self, mark: Mark) -> bool:
        """A node stays in while it asks the hub about `max_out`, and only the answer that keeps it in is an event."""
        following = bisect.bisect_left(self._caps, mark.time)
        if following < len(self._caps) and self._caps[following] - mark.time <= _ASKS_FOR:
            return True
        return bool(mark.detail & _CAPPED) and not (self._outage and mark.time - self._outage.start <= _ASKS_FOR)

    def _set_cap(self, mark: Mark) -> None:
        for fault in self.faults.values():
            fault.capped = mark.does is MarkKind.CAP

    def _drop_fault(self, mark: Mark) -> None:
        key = fault_key(mark.check, mark.subject, mark.code)
        if key not in self.faults and mark.detail & _CRITICAL:  # two checks may have read one line of a log
            key = next((each for each in self.faults if each[1:] == key[1:]), key)
        fault = self.faults.get(key)
        if fault and (fault.check == mark.check or fault.observed or not mark.detail & _OBSERVED):
            self._just_cleared |= fault.stops_work and mark.does is MarkKind.CLEAR
            del self.faults[key]

    def _set_effect(self, mark: Mark) -> None:
        if fault := self.faults.get(fault_key(mark.check, mark.subject, mark.code)):
            fault.check = mark.check
            fault.observed = bool(mark.detail & _OBSERVED)
            fault.silenced = bool(mark.detail & _SILENCED)

    def _drop_faults(self, mark: Mark) -> None:
        self.faults.clear()

    def _start_afresh(self, mark: Mark) -> None:
        self.faults.clear()
        self._silences.clear()
        self._maintenance = self._hold = None
        self._pending = ""

    def _silence(self, mark: Mark) -> None:
        key = mark.check, mark.code, mark.subject
        self._silences[key] = mark.until or FOREVER
        self._next_expiry = min(self._next_expiry, self._silences[key])
        for fault in self.faults.values():
            fault.silenced |= _covers(key, fault)

    def _unsilence(self, mark: Mark) -> None:
        self._end_silence((mark.check, mark.code, mark.subject))

    def _end_silence(self, key: SilenceKey) -> None:
        self._silences.pop(key, None)
        for fault in self.faults.values():
            if _covers(key, fault):
                fault.silenced = any(_covers(other, fault) for other in self._silences)

    def _rename(self, mark: Mark) -> None:
        for fault in self.faults.values():
            fault.check = mark.check if fault.check == mark.name else fault.check
        self.faults = {fault_key(fault.check, *key[1:]): fault for key, fault in self.faults.items()}
        self._silences = {
            (mark.check if check == mark.name else check, code, subject): until
            for (check, code, subject), until in self._silences.items()
        }

    def _maintain(self, mark: Mark) -> None:
        if not self._maintenance or self._maintenance.name:
            self._maintenance_since = mark.time
        self._maintenance = mark
        self._next_expiry = min(self._next_expiry, mark.until or FOREVER)

    def _end_maintenance(self, mark: Mark) -> None:
        self._maintenance = None
        self._pending = MAINTENANCE if mark.time < self._last_pass else ""

    def _begin_hold(self, mark: Mark) -> None:
        self._hold = mark

    def _end_hold(self, mark: Mark) -> None:
        self._hold = None

    def _boot(self, mark: Mark) -> None:
        self._hold = None
        self._pending = (self._pending or STARTING) if mark.time < self._last_pass else ""

    def _first_pass(self, mark: Mark) -> None:
        self._pending = ""

    def _set_silent(self, mark: Mark) -> None:
        self._silent = mark.does is MarkKind.FALL_SILENT

    def _forget(self, mark: Mark) -> None:
        self._forgotten = self._forgotten or mark.time
        self._silent = False

    def _note_gap(self, mark: Mark) -> None:
        self.timeline.gaps.append(mark.time)

    def _note_job(self, mark: Mark) -> None:
        fate = JobFate(mark.detail)
        # For a fault that is only observed, a guard names the culprit but leaves the job's status as it is.
        if fate is JobFate.HANDED_BACK and self.faults and all(f.observed or f.capped for f in self.faults.values()):
            fate = JobFate.FAILED
        self.timeline.jobs.append((mark.time, fate, mark.name or f"unnamed {mark.seq}"))

    def _expire(self, before: float) -> None:
        """Ends silences and maintenance on time. An agent that is down says so only later."""
        while True:
            maintenance = (self._maintenance.until if self._maintenance else 0) or FOREVER
            self._next_expiry = time = min([maintenance, *self._silences.values()])
            if time >= before:
                return
            self._run_out(time)
            self._settle(time)

    def _run_out(self, time: float) -> None:
        if self._maintenance and self._maintenance.until == time:
            self._maintenance = None
        for key in [key for key, until in self._silences.items() if until == time]:
            self._end_silence(key)

    def _settle(self, time: float) -> None:
        """Ends and begins spans and outages, after all that happened at this time."""
        stopping, present = [], self._forgotten is None
        for fault in self.faults.values():
            fault.since = (fault.since or time) if present and fault.stops_work else 0.0
            if fault.since:
                stopping.append(fault)
        if len(stopping) > 1:
            stopping.sort(key=attrgetter("since", "cause", "mark.subject"))
        if stopping and not self._outage:
            self._outage = Outage(time, FOREVER, stopping[0].cause)
            self.timeline.outages.append(self._outage)
        elif self._outage and not stopping:
            self._outage.end, self._outage.repaired = time, self._just_cleared
            self._outage = None
        self._just_cleared = False

        shares = _share_out(self._claims(stopping)) if present else []
        if shares != self._shares:
            for span in self._spans:
                span.end = time
            self._shares, self._spans = shares, [Span(time, FOREVER, *share) for share in shares]
            self.timeline.spans += self._spans
        if present and not (shares or self.faults or self._silences or self._maintenance):
            self.idle_at.append(time)

    def _claims(self, stopping: list[OpenFault]) -> list[tuple[str, str, str]]:
        """What keeps work out, with the first right to the time first: its kind, its cause and any single devices."""
        claims = [(FAULT, f.cause, f.mark.subject if f.mark.detail & _DEVICE else "") for f in stopping]
        if self._maintenance and not self._maintenance.name:
            claims.insert(sum(f.since < self._maintenance_since for f in stopping), (MAINTENANCE, MAINTENANCE, ""))
        if self._silent:
            claims.append((SILENT, SILENT, ""))
        if self._hold:
            claims.append((self._hold.name, self._hold.name, self._hold.subject))
        if self._pending and not self._maintenance:
            claims.append((self._pending, self._pending, ""))
        return claims


def _share_out(claims: list[tuple[str, str, str]]) -> list[tuple[str, str, bool, int, int, bool]]:
    """Gives the node to the first claim, and each GPU to the first claim that covers it."""
    shares: list[tuple[str, str, bool, int, int, bool]] = []
    taken: set[str] = set()
    for kind, cause, devices in claims:
        if not devices:
            return [*shares, (kind, cause, not shares, ALL, len(taken), False)]
        gpus = set(filter(Subject.is_gpu, devices.split(", "))) - taken
        if gpus or not shares:
            shares.append((kind, cause, not shares, len(gpus), 0, False))
        taken |= gpus
    if shares:
        kind, cause, _, own, _, _ = shares[0]
        shares[0] = kind, cause, True, own, len(taken) - own, True
    return shares


def _covers(key: SilenceKey, fault: OpenFault) -> bool:
    check, code, subject = key
    return Silence(check, datetime.max, code=code, subject=subject).covers(
        fault.check, fault.mark.subject, fault.mark.code
    )


def with_lost_beginnings(marks: list[Mark], cut: float) -> list[Mark]:
    """Adds a beginning at `cut`, where the history starts, for each thing that the marks only change or end."""
    is_trimmed = marks[0].does is MarkKind.NOTHING and not marks[0].seq  # an end may then be of what had run out before
    seen: set[object] = {*_PAIRS.values()} if is_trimmed else set()
    found = []
    for mark in marks:
        if mark.does is MarkKind.START_AFRESH:
            break
        if mark.does in (MarkKind.OPEN, MarkKind.CHANGE, MarkKind.CLEAR, MarkKind.RETIRE):
            what: object = mark.subject, mark.code
            begins = None if mark.does is MarkKind.OPEN or mark.detail & _WORSENED else MarkKind.OPEN
        elif mark.does in _PAIRS:
            what = _PAIRS[mark.does]
            begins = None if mark.does is what else _PAIRS[mark.does]
        else:
            continue
        if begins and what not in seen and cut < mark.time:
            found.append(Mark(cut, 0, begins, mark.detail, mark.name, mark.check, mark.subject, mark.code))
        seen.add(what)
    return sorted([*found, *marks]) if found else marks


_PAIRS = {
    **dict.fromkeys((MarkKind.MAINTAIN, MarkKind.END_MAINTENANCE), MarkKind.MAINTAIN),
    **dict.fromkeys((MarkKind.FALL_SILENT, MarkKind.BE_HEARD), MarkKind.FALL_SILENT),
}
_CHANGES = {
    MarkKind.OPEN: Replay._put_fault,
    MarkKind.CHANGE: Replay._put_fault,
    MarkKind.CLEAR: Replay._drop_fault,
    MarkKind.RETIRE: Replay._drop_fault,
    MarkKind.SET_EFFECT: Replay._set_effect,
    MarkKind.CAP: Replay._set_cap,
    MarkKind.UNCAP: Replay._set_cap,
    MarkKind.DROP_FAULTS: Replay._drop_faults,
    MarkKind.START_AFRESH: Replay._start_afresh,
    MarkKind.SILENCE: Replay._silence,
    MarkKind.UNSILENCE: Replay._unsilence,
    MarkKind.RENAME: Replay._rename,
    MarkKind.MAINTAIN: Replay._maintain,
    MarkKind.END_MAINTENANCE: Replay._end_maintenance,
    MarkKind.HOLD: Replay._begin_hold,
    MarkKind.END_HOLD: Replay._end_hold,
    MarkKind.BOOT: Replay._boot,
    MarkKind.FIRST_PASS: Replay._first_pass,
    MarkKind.FALL_SILENT: Replay._set_silent,
    MarkKind.BE_HEARD: Replay._set_silent,
    MarkKind.FORGET: Replay._forget,
    MarkKind.GAP: Replay._note_gap,
    MarkKind.JOB: Replay._note_job,
}
