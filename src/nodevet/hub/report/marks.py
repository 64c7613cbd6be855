"""Picks the events that bear on the report, and reduces each to a mark: a short form that is quick to read."""

import contextlib
import re
from datetime import datetime
from enum import IntEnum, IntFlag
from typing import cast

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from nodevet.api.fleet import SILENT
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.hub.records import cause_of
from nodevet.hub.storage import tables
from nodevet.model import Event

# The hub's own actions, for what a verdict shows and no event of the agent tells.
FAULT_EFFECT, NO_FAULTS = "fault-effect", "no-faults"


class MarkKind(IntEnum):
    """What a mark does. The numbers are stored."""

    NOTHING = 0  # but it shows that the node was in the fleet
    OPEN = 1
    CHANGE = 2
    CLEAR = 3
    RETIRE = 4
    SET_EFFECT = 5
    DROP_FAULTS = 6
    START_AFRESH = 7  # the agent has a new store
    SILENCE = 8
    UNSILENCE = 9
    RENAME = 10
    MAINTAIN = 11
    END_MAINTENANCE = 12
    HOLD = 13
    END_HOLD = 14
    BOOT = 15
    FIRST_PASS = 16
    FALL_SILENT = 17
    BE_HEARD = 18
    FORGET = 19
    GAP = 20
    JOB = 21
    CAP = 22
    UNCAP = 23


class Trait(IntFlag):
    """What a mark says of its fault."""

    CRITICAL = 1
    OBSERVED = 2
    SILENCED = 4
    DEVICE = 8
    WORSENED = 16  # it was a warning until now
    CAPPED = 32


class JobFate(IntEnum):
    """What became of a job. If several marks name one job, the lowest counts."""

    TURNED_AWAY = 0
    REQUEUED = 1
    EVICTED = 2
    HANDED_BACK = 3
    FAILED = 4


class Mark(Struct, array_like=True, omit_defaults=True, frozen=True, order=True, gc=False):
    """One event of a node. Marks sort by time, and then in the order in which they were stored."""

    time: float
    seq: int
    does: MarkKind
    detail: int = 0  # a fault's `Trait`s, or a `JobFate`
    name: str = ""  # a fault's cause, a hold's kind, a job's id, or a check's former name
    check: str = ""
    subject: str = ""  # a hold may have several, with commas
    code: str = ""
    until: float = 0.0


class _StoredEvent(Struct, gc=False):
    """The fields that marks need. Its words are plain text, since a newer hub may know more of them."""

    type: str
    id: int = 0
    message: str = ""
    check: str = ""
    subject: str = ""
    code: str = ""
    severity: str | None = None
    was: str | None = None
    scope: str | None = None
    observed: bool = False
    capped: bool = False
    silenced: bool = False
    by: str = ""
    job: str = ""
    user: str = ""
    status: int | None = None
    culprit: str | None = None


_OF_FAULTS = {
    "opened": MarkKind.OPEN,
    "changed": MarkKind.CHANGE,
    "cleared": MarkKind.CLEAR,
    "retired": MarkKind.RETIRE,
}
_PLAIN_ACTIONS = {
    "boot": MarkKind.BOOT,
    "first-pass": MarkKind.FIRST_PASS,
    "maintenance-end": MarkKind.END_MAINTENANCE,
    "hold-end": MarkKind.END_HOLD,
    SILENT: MarkKind.FALL_SILENT,
    "heard": MarkKind.BE_HEARD,
    "forgotten": MarkKind.FORGET,
    "capped": MarkKind.CAP,
    "uncapped": MarkKind.UNCAP,
    "hub-reached": MarkKind.NOTHING,
    NO_FAULTS: MarkKind.DROP_FAULTS,
}
_OF_JOBS = {
    "job-refused": JobFate.TURNED_AWAY,
    "slurm-evicted": JobFate.REQUEUED,
    "kubernetes-evicted": JobFate.EVICTED,
}
_OTHER_ACTIONS = "started", "silence", "unsilence", "renamed", "maintenance", "hold", FAULT_EFFECT
_SLURM = "slurm"  # the owner of a maintenance reservation, which lets jobs in
_UNTIL = re.compile(r" until (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)")
_SILENCE = re.compile(
    r"(?:silenced|(?:ended )?the silence of) (?:(\S+) of )?\S+(?: on (.+?))?(?: until \d| is over$|: |$)"
)
_HOLD = re.compile(r"(.*?) (?:is|are) held for a (\w+)( that gives way)?")
_RENAMED = re.compile(r"the check (.+) is now named ")
_JOB = re.compile(r"(?:requeued job|evicted pod) (\S+): ")
_decode = msgspec.json.Decoder(_StoredEvent).decode
_E = tables.events.c

# The database leaves out the jobs that no node's fault ended, which are most of the history.
IS_RELEVANT = sa.case(
    (_E.type == "job", _E.data.like('%"culprit":"node"%') | _E.data.like('%"culprit":"shared"%')),
    (_E.type == "action", _E.code.in_([*_PLAIN_ACTIONS, *_OF_JOBS, *_OTHER_ACTIONS])),
    else_=_E.type.in_([*_OF_FAULTS, "gap"]),
)


def read_mark(seq: int, time: float, origin: str, data: str) -> Mark | None:
    """The mark for a row of the history, if it has one."""
    try:
        event = _decode(data)
    except msgspec.DecodeError:
        return Mark(time, seq, MarkKind.GAP)
    if does := _OF_FAULTS.get(event.type):
        if does is MarkKind.OPEN and event.severity != "critical":
            return None
        cause = cause_of(cast(Event, event))
        return Mark(time, seq, does, _traits(event), cause, event.check, event.subject, event.code)
    if event.type == "job":
        by_guard = event.by.removeprefix("guest ") == event.user
        fate = JobFate.HANDED_BACK if by_guard or event.status == NODE_AT_FAULT else JobFate.FAILED
        return Mark(time, seq, MarkKind.JOB, fate, event.job) if event.status != 0 else None
    if event.type == "gap":
        return Mark(time, seq, MarkKind.GAP)
    if event.code in _PLAIN_ACTIONS:
        return Mark(time, seq, _PLAIN_ACTIONS[event.code])
    return _read_action(event, seq, time, origin)


def _read_action(event: _StoredEvent, seq: int, time: float, origin: str) -> Mark | None:
    """Reads an action whose details are only in its message."""
    code, message = event.code, event.message
    if code == "started":
        return Mark(time, seq, MarkKind.START_AFRESH if event.id == 1 else MarkKind.NOTHING)
    if code in _OF_JOBS:
        named = _JOB.match(message)
        return Mark(time, seq, MarkKind.JOB, _OF_JOBS[code], event.job or (named[1] if named else ""))
    if code == "maintenance":
        kind = "reservation" if event.by == _SLURM else ""
        return Mark(time, seq, MarkKind.MAINTAIN, name=kind, until=_read_until(message, time, origin))
    if code in ("silence", "unsilence"):
        only, subject = match.groups("") if (match := _SILENCE.match(message)) else ("", "")
        if code == "unsilence":
            return Mark(time, seq, MarkKind.UNSILENCE, 0, "", event.check, subject, only)
        return Mark(time, seq, MarkKind.SILENCE, 0, "", event.check, subject, only, _read_until(message, time, origin))
    if code == FAULT_EFFECT:
        return Mark(
            time, seq, MarkKind.SET_EFFECT, _traits(event), "", event.check, event.subject, message.split(" ")[0]
        )
    if code == "renamed" and (match := _RENAMED.match(message)):
        return Mark(time, seq, MarkKind.RENAME, name=match[1], check=event.check)
    if code == "hold" and (match := _HOLD.match(message)) and not match[3]:
        return Mark(time, seq, MarkKind.HOLD, name=match[2], subject="" if match[1] == "the node" else match[1])
    return None


def _traits(event: _StoredEvent) -> int:
    # Plain numbers, in the order of `Trait`: its own operators are slow.
    critical, device, worsened = event.severity == "critical", event.scope == "device", event.was == "warning"
    return critical | event.observed << 1 | event.silenced << 2 | device << 3 | worsened << 4 | event.capped << 5


def _read_until(message: str, time: float, origin: str) -> float:
    """The end that a message names, by the hub's clock, or 0. `origin` has the event's time by the node's clock."""
    until = 0.0
    with contextlib.suppress(ValueError):
        if match := _UNTIL.search(message):
            until = datetime.fromisoformat(match[1]).timestamp() + 1  # it was cut to the second
            until += time - float(origin.partition("@")[2])
    return until if until > time else 0.0
