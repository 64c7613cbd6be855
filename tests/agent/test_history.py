"""The history, with bad events and wrong clocks."""

import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
from agents import until

from nodevet import policy
from nodevet.agent.ledger import Ledger
from nodevet.agent.store import Store, peek
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2
from nodevet.checks import failed
from nodevet.checks.notes import Notes
from nodevet.host import Host
from nodevet.model import Event, EventType

DAY = 86400
DAMAGE = [
    "json = 'nonsense'",
    "json = CAST(x'fffe' AS TEXT)",
    "json = json_set(json, '$.type', 'unheard-of')",
    """json = replace(json, '"message":"', '"message":"\\ud800')""",
    "json = json_set(json, '$.time', '0001-01-01T00:00:00+14:00')",
    "json = json_set(json, '$.time', '2026-01-01T00:00:00')",
    "json = json_set(json, '$.status', 1099511627776)",
    "json = json_set(json, '$.message', hex(zeroblob(3000000)))",
    "json = 7, time = 'never'",
]


def test_damaged_rows_block_neither_the_history_nor_the_hub(agent, lite_hub):
    agent.start()
    ids = [agent.client.report("it is broken", code=f"code-{n}").events[0].id for n in range(len(DAMAGE) + 2)]
    agent.stop()
    with closing(sqlite3.connect(agent.state_dir / "state.db")) as db, db:
        for number, damage in zip(ids, [*DAMAGE, "json = json_set(json, '$.id', 1)"], strict=False):
            db.execute(f"UPDATE events SET {damage} WHERE id = ?", (number,))
    history = lite_hub.start().enrol(agent).start().events()
    assert [event.id for event in history if event.code == "event-skipped"] == ids[:-2]
    assert [event.id for event in history if event.type == "opened"] == ids[-2:]
    assert "passed over an event" in agent.cli("history").stdout
    until(lambda: {event.id for event in lite_hub.events()} >= {event.id for event in history}, "the hub to have all")


def with_ledger(folder, use):
    """Returns the stored events."""

    async def run():
        ledger = Ledger(policy.Plan("n", {}), Host(), store)
        await use(ledger)
        await ledger.record_event("later", "it goes on")
        return [event async for event in ledger.journal.read_between(0, float("inf"))]

    with closing(store := Store(folder, 90 * DAY, 1000)):
        published = asyncio.run(run())
        assert [to_message(event, agent_pb2.Event).id for event in published] == [e.id for e in store.events(0, 99)]
        return published


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"message": "lone \udc80 surrogate"}, "bad"),
        ({"message": "x" * 5_000_000}, "bad"),
        ({"time": datetime.min.replace(tzinfo=UTC)}, "event-skipped"),
        ({"status": 2**70}, "event-skipped"),
        ({"job": object()}, "event-skipped"),
    ],
)
def test_an_event_that_cannot_be_sent_is_mended_or_passed_over(tmp_path, fields, code):
    event = Event(**{"time": datetime.now(UTC), "type": EventType.ACTION, "code": "bad", "message": ""} | fields)
    events = with_ledger(tmp_path, lambda ledger: ledger.apply(lambda record, *_: policy.RecordChange(record, [event])))
    assert [event.code for event in events] == [code, "later"]


def test_a_fault_is_stored_in_spite_of_bad_text_and_bad_notes(tmp_path):
    async def use(ledger):
        ledger.notes |= {"bad": Notes(data={"x": object()}), "good": Notes(data={"x": 1})}
        await ledger.apply(partial(policy.report, finding=failed("node", "broken", "a \udc80"), by="me"))
        assert "notes are not JSON" in ledger.trouble.message

    with_ledger(tmp_path, use)
    assert b'"broken"' in msgspec.json.encode(peek(tmp_path)) and [*peek(tmp_path).notes] == ["good"]


class History:
    """A store whose clocks a test moves."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.wall, self.running, self.last = folder, time.time(), 0.0, 0
        monkeypatch.setattr(time, "time", lambda: self.wall)
        monkeypatch.setattr("nodevet.agent.store.time", SimpleNamespace(time=time.time, monotonic=lambda: self.running))
        self.store = None
        self.restart()

    def restart(self):
        if self.store:
            self.store.close()
        self.store = Store(self.folder, 90 * DAY, 100_000)
        self.store.load()

    def add(self, count, *, step=0, wait=0):
        """After a step of the clock and a wait, in days. Returns how many events are stored."""
        self.wall += (step + wait) * DAY
        self.running += wait * DAY
        ids, when = range(self.last + 1, self.last + count + 1), datetime.fromtimestamp(self.wall, UTC)
        self.store.save(b"{}", [Event(id=n, time=when, type=EventType.ACTION, message="") for n in ids])
        self.last += count
        return len(self.store.events(0, 99999))


@pytest.fixture
def history(tmp_path, monkeypatch):
    history = History(tmp_path, monkeypatch)
    yield history
    history.store.close()


@pytest.mark.parametrize("step", [-400, 400, 20_000])
@pytest.mark.parametrize("restart", [False, True])
def test_a_wrong_clock_prunes_nothing(history, step, restart):
    history.add(1500)
    for days in (step, 0, 0, -step, 0):
        if restart:
            history.restart()
        assert history.add(600, step=days, wait=1) == history.last


def test_events_age_out_as_time_really_passes(history):
    history.add(1500)
    assert history.add(1200, wait=60) == 2700
    history.restart()
    assert history.add(1, step=10) == 2701  # the node was off
    assert history.add(1, wait=21) == 1202
