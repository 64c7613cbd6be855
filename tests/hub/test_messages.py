"""No verdict is too large to be heard, and no event holds up the next."""

import contextlib
import sqlite3
from datetime import UTC, datetime

import psycopg
from hubs import fault

from nodevet.agent.fleet import messages
from nodevet.api.v1 import agent_pb2, hub_pb2
from nodevet.model import CheckResult, Event, EventType, Fault, Outcome, Severity, Verdict

NOW = datetime.now(UTC)


def made(severity, **more):
    fields = fault(severity=severity, **more)
    del fields["ago"]
    return Fault(since=NOW, **fields)


def test_a_huge_verdict_is_heard_with_its_worst_parts(lite_hub):
    noise, worst = made(Severity.WARNING, message="é" * 400), made(Severity.CRITICAL, subject="\udcff" + "x" * 2**21)
    checks = [*[CheckResult("fine", Outcome.PASS, 0, "x" * 400)] * 6000, CheckResult("broken", Outcome.FAIL)]
    verdict = Verdict(node="gpu1", state="unhealthy", faults=(*[noise] * 6000, worst), checks=tuple(checks))
    standing = messages.encode_standing(verdict, {f"label{n}": "x" * 1000 for n in range(6000)}, {})
    said = standing.verdict
    assert standing.ByteSize() < 2**19 and len(said.faults) + len(said.checks) + len(standing.labels) < 5000
    lite_hub.start().node("gpu1").ask(standing=standing)
    (shown,) = lite_hub.status().nodes
    assert (shown.state, shown.faults[0].severity, shown.checks[0].name) == ("unhealthy", "critical", "broken")
    assert shown.faults[-1].message.startswith(f"{6002 - len(shown.faults)} more faults")


def test_events_go_in_batches_that_fit_and_a_bad_one_is_stood_in_for(lite_hub):
    node = lite_hub.start().node("gpu1")
    waiting = [Event(id=n, time=NOW, type=EventType.JOB, message="é" * 2**20, job="x" * 9999) for n in range(1, 50)]
    waiting.append(Event(id=50, time=NOW, type=EventType.JOB, message="", status=2**40))
    while batch := messages.encode_events(waiting):
        node.ask(events=batch)
        del waiting[: len(batch)]
    assert [event.id for event in lite_hub.events()] == list(range(1, 51))
    assert [event.id for event in lite_hub.events("event-skipped")] == [50]


def test_what_the_hub_cannot_read_hides_nothing_else(lite_hub):
    node = lite_hub.start().node("gpu1")
    verdict = agent_pb2.Verdict(state="unhealthy", reason="it rattles", remedy="none", faults=[{"code": "no-time"}])
    events = [agent_pb2.Event(id=1, type="opened", message="it has no time")]
    node.ask(standing=hub_pb2.Standing(verdict=verdict), events=events)
    node.record({"id": 2, "type": "opened"})
    assert "it rattles" in lite_hub.status().causes[0].message and lite_hub.states() == {"gpu1": "unhealthy"}
    assert [(event.id, event.code) for event in lite_hub.events()] == [(1, "event-skipped"), (2, "")]


def test_an_event_that_the_database_refuses_holds_up_no_other(hub):
    node, url = hub.start().node("gpu1"), hub.options["database"]
    with contextlib.closing(psycopg.connect(url) if url else sqlite3.connect(hub.state_dir / "hub.db")) as connection:
        connection.execute("ALTER TABLE events ADD COLUMN picky INTEGER CHECK (code != 'refused')")
        connection.commit()
    node.record(*({"type": "action", "code": code} for code in ("before", "refused", "after")))
    assert [event.code for event in hub.events()] == ["before", "event-skipped", "after"]
    assert not hub.status().trouble
