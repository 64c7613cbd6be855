"""What the hub's events say of a job that ran from minute 100 to minute 200."""

from datetime import UTC, datetime, timedelta

import pytest

from nodevet.api.fleet import NodeStatus
from nodevet.jobs.past.history import NodeHistory
from nodevet.jobs.past.question import AnswerSource, RunQuestion
from nodevet.model import Culprit, Event, EventType, Scope, Severity

MINE, OTHER = "gpu:0000:3b:00", "gpu:0000:5e:00"


def at(minute):
    return datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)


def event(minute, kind, code="broken", **more):
    return Event(id=1, time=at(minute), type=EventType(kind), code=code, message=code, **more)


def fault(opened, cleared=None, subject="node", **more):
    scope = Scope.NODE if subject == "node" else Scope.DEVICE
    about = {"check": "probe", "subject": subject, "scope": scope, "severity": Severity.CRITICAL, **more}
    return [event(minute, kind, **about) for minute, kind in ((opened, "opened"), (cleared, "cleared")) if minute]


def actions(**minutes):
    return [event(minute, "action", code) for code, minute in minutes.items()]


def recorded(minute, culprit, user="uid 5"):
    return [event(minute, "job", "", job="7", user=user, status=1, culprit=Culprit(culprit))]


def judge(events, start=100, began=0):
    status = NodeStatus(node="n1", state="healthy", since=at(900))
    question = RunQuestion(ids=("7",), uid=5, start=start and at(start), end=at(200), gpus={"n1": [MINE]})
    history = NodeHistory(status, sorted([*actions(started=began), *events], key=lambda each: each.time))
    answer = history.answer("n1", AnswerSource.HUB, question)
    return f"{answer.culprit}{'?' * answer.suspect}"


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], "job"),
        (fault(199, 300), "node"),
        (fault(50, 300), "node"),
        (fault(None, 300), "node"),  # it opened before the history begins
        (fault(50, 99), "job"),
        (fault(110, 164), "job"),
        (fault(110, 166), "node"),
        (fault(199, 300, shared=True), "shared"),
        (fault(199, 300, observed=True), "node"),
        (fault(199, 300, silenced=True), "unknown"),
        (fault(199, 300, severity=Severity.WARNING), "job"),
        (fault(199, 300, MINE), "node"),
        (fault(199, 300, OTHER), "job"),
        (fault(200.5, 300), "job?"),
        (fault(200.5, 300) + recorded(200.6, "node"), "node"),  # the Epilog's checks found it
        (fault(200.5, 300) + recorded(200.6, "node", "uid 6"), "job?"),
        (fault(200.5, 300) + recorded(200.1, "job"), "job"),
        (fault(210, 300), "job"),
        ([event(199, "job_error", "xid-94", subject=MINE, culprit=Culprit.NODE)], "node"),
        ([event(199, "job_error", "xid-13", subject=MINE)], "job"),
        (actions(boot=199), "node"),
        (actions(boot=180) + recorded(200.1, "job"), "job"),  # its Prolog called after the boot
        (recorded(199, "job") + actions(boot=199.9), "node"),
        (actions(boot=205), "unknown?"),
        (actions(boot=205) + recorded(200.1, "job"), "job"),
        (actions(boot=400), "job"),
        (actions(silent=200.5), "unknown?"),
        (actions(silent=199, heard=230), "job"),  # it was only cut off, and has sent its events since
        (actions(silent=199, started=230, heard=230), "unknown?"),
        (actions(silent=400), "job"),
        (actions(maintenance=150), "unknown"),
        (actions(maintenance=150, **{"maintenance-end": 160}), "job"),
        (actions(maintenance=150, **{"maintenance-end": 199}), "unknown"),
        ([*actions(maintenance=150), event(199, "action", "gone", subject=MINE, culprit=Culprit.NODE)], "node"),
        ([event(250, "gap")], "unknown"),
    ],
)
def test_events(events, expected):
    assert judge(events) == expected


def test_a_node_that_joined_later_is_not_cleared():
    assert judge([], began=150) == "unknown"


def test_without_a_start_a_fault_that_had_ended_is_blamed_only_if_the_node_said_so_then():
    assert judge(fault(190, 195) + recorded(200, "node"), start=None) == "node"
    assert judge(fault(190, 195) + recorded(200, "job"), start=None) == "job"
    assert judge(fault(190, 195) + recorded(200, "unknown"), start=None) == "unknown?"
