import asyncio
import random
import signal
import sqlite3
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from agents import nodevet, until

from nodevet.agent.ledger import Ledger
from nodevet.agent.store import Store
from nodevet.api.client import Unreachable
from nodevet.host import Host
from nodevet.model import Event, EventType
from nodevet.policy import Plan


def test_a_restart_in_the_same_boot_changes_no_verdict(agent):
    broken, vague = agent.switch("broken"), agent.switch("vague", convention="nagios")
    broken.fail()
    vague.does("exit 3")
    before = agent.start().verdict()
    for switch in (broken, vague):
        switch.does("sleep 10")  # so that only the store can know
    agent.stop(signal.SIGKILL)
    after = agent.start(settled=False).verdict()
    assert (after.state, after.faults) == ("unhealthy", before.faults)
    assert [check.outcome for check in after.checks] == ["fail", "unknown"]


def test_kill_9_loses_no_fault_that_was_reported(agent):
    chance, confirmed = random.Random(1), []

    def report_until_killed(round):
        with suppress(Unreachable):
            for n in range(40):
                agent.client.report("broken", code=f"r{round}-{n}")
                confirmed.append(f"r{round}-{n}")

    for round in range(5):
        agent.start()
        reporter, enough = (
            threading.Thread(target=report_until_killed, args=[round]),
            len(confirmed) + chance.randint(1, 12),
        )
        reporter.start()
        until(lambda: len(confirmed) >= enough)  # noqa: B023
        agent.stop(signal.SIGKILL)
        reporter.join()
    stored = [fault.code for fault in agent.start().verdict().faults]
    assert set(stored) >= set(confirmed)
    assert sorted(event.code for event in agent.events("opened")) == sorted(stored)


def test_a_healthy_node_writes_nothing(agent):
    switch = agent.switch(every="0.05s")
    switch.does("date +%N")  # another message each time
    agent.start()
    written, runs = (agent.state_dir / "state.db").read_bytes(), switch.runs
    until(lambda: switch.runs > runs + 5)
    assert (agent.state_dir / "state.db").read_bytes() == written


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"no database" * 99,
        lambda data: data[:5000],
        lambda data: data.replace(b'{"record"', b'{"re\xff\xfe]'),
    ],
)
def test_a_corrupt_store_is_set_aside(agent, damage):
    agent.start().stop()
    store = agent.state_dir / "state.db"
    store.write_bytes(damaged := damage(store.read_bytes()))
    (fault,) = agent.start().verdict().faults
    (aside,) = agent.state_dir.glob("state.db.corrupt-*Z")
    assert aside.read_bytes() == damaged
    assert (fault.code, fault.severity) == ("store-corrupt", "warning") and aside.name in fault.message
    assert agent.client.clear("store-corrupt").verdict.state == "healthy"


def test_a_store_that_is_damaged_or_deleted_under_a_running_agent_loses_no_fault(agent):
    agent.start().client.report("first", code="first")
    (agent.state_dir / "state.db").write_bytes(b"no database" * 999)
    agent.client.report("second", code="second")
    until(lambda: len(agent.verdict().faults) == 3)
    (agent.state_dir / "state.db").unlink()
    agent.client.report("third", code="third")
    agent.stop(signal.SIGKILL)
    assert {fault.code for fault in agent.start().verdict().faults} == {"first", "second", "third", "store-corrupt"}


def test_a_newer_store_is_refused_and_left_alone(agent):
    agent.start().stop()
    store = agent.state_dir / "state.db"
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA user_version = 99")
    before, refused = store.read_bytes(), nodevet("serve", "--config", agent.config)
    assert refused.returncode == 2 and "newer nodevet" in refused.stderr
    assert store.read_bytes() == before


@pytest.mark.parametrize(("shared", "named"), [("endpoint", "socket"), ("state_dir", "store")])
def test_a_second_agent_is_refused(new_agent, shared, named):
    first, second = new_agent().start(), new_agent()
    second.options[shared] = first.options[shared]
    refused = nodevet("serve", "--config", second.write())
    assert refused.returncode == 2 and f"another agent or hub is already using the {named}" in refused.stderr
    assert first.cli("gate").returncode == 0


def test_a_file_in_the_sockets_place_is_not_removed(agent):
    agent.socket.write_text("precious")
    assert nodevet("serve", "--config", agent.write()).returncode == 2
    assert agent.socket.read_text() == "precious"


@pytest.mark.parametrize(("age", "limit", "kept"), [(0, 100, 100), (0, 5000, 1500), (91, 5000, 1000)])
def test_history_is_bounded_by_count_and_age(tmp_path, age, limit, kept):
    time = datetime.now(UTC) - timedelta(days=age)
    with closing(Store(tmp_path, 90 * 86400, limit)) as store:
        store.save(b"{}", [Event(id=n, time=time, type=EventType.ACTION, message="") for n in range(1, 1501)])
        assert [event.id for event in store.events(0, 9999)] == list(range(1501 - kept, 1501))


def test_changes_share_a_write_only_if_they_came_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr("nodevet.agent.ledger.STALL", None)
    began, may_end, writes = threading.Event(), threading.Event(), []

    class Slow(Store):
        def save(self, snapshot, events):
            writes.append([event.code for event in events if event.code in ("a", "b", "c", "d")])
            began.set()
            may_end.wait()
            super().save(snapshot, events)

    async def tell_all():
        ledger = Ledger(Plan("n", {}), Host(), store)
        tellers = [asyncio.create_task(ledger.record_event(code, "")) for code in "ab"]
        await asyncio.to_thread(began.wait)
        tellers += [asyncio.create_task(ledger.record_event(code, "")) for code in "cd"]
        await asyncio.sleep(0)
        early = [teller.done() for teller in tellers]
        may_end.set()
        await asyncio.gather(*tellers)
        return early, ledger.journal.last_id - ledger.journal.published

    with closing(store := Slow(tmp_path, 86400, 100)):
        assert asyncio.run(tell_all()) == ([False] * 4, 0)
    assert writes == [["a", "b"], ["c", "d"]]
