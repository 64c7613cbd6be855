"""What each release wrote can still be opened, and nothing in it is lost. `write.py` stores a release's files."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from nodevet.agent import mirror, notices
from nodevet.agent.store import Store
from nodevet.hub import serve
from nodevet.hub.server.access import HubCredentials
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import RecordTable, tables
from nodevet.policy import Plan
from nodevet.policy.effect import effect_by_check

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """A copy: opening a database may change it."""
    return shutil.copytree(request.param, tmp_path / "stored")


def rows(database, query):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchall()


def as_in_0_1_0(record):
    """Today's record, with what has since been renamed or is now worked out, in the words of that release."""
    fields = {**msgspec.structs.asdict(record), "cases": {}, "pasts": {}, "results": {}}
    fields["maintenance"] = record.maintenance
    for tracked in record.faults.values():
        for check, stored in tracked.findings.items():
            name = f"{check} {tracked.code} {tracked.subject}"
            fault = effect_by_check(record, Plan("gpu017", {}), tracked, check).fault
            more = {"fault": fault, "occurrence": stored.finding.occurrence}
            fields["cases"][name] = msgspec.structs.asdict(tracked) | more
            if tracked.key in record.spells:
                fields["spells"] = fields["spells"] | {name: record.spells[tracked.key]}
    fields["pasts"] = {name: msgspec.structs.asdict(past) for name, past in record.cleared.items()}
    for name, result in record.results.items():
        severities = {"fail": "critical", "warn": "warning"}
        streaks = [msgspec.structs.asdict(each) | {"severity": severities[each.outcome]} for each in result.streaks]
        fields["results"][name] = msgspec.structs.asdict(result) | {"suspicions": streaks}
    return fields


def assert_whole(text, opened):
    """Decoding passes over a key that it doesn't know, so a renamed field would be lost with no error."""

    def compare(old, new, where):
        if isinstance(old, dict):
            assert old.keys() <= new.keys(), f"{where} has lost {old.keys() - new.keys()}"
            for key in old:
                compare(old[key], new[key], f"{where}.{key}")
        elif isinstance(old, list) and all(isinstance(each, str) for each in old):
            assert sorted(old) == sorted(new), where  # it may be a set
        elif isinstance(old, list):
            for first, second in zip(old, new, strict=True):
                compare(first, second, f"{where}[]")
        else:
            assert old == new, where

    compare(json.loads(text), json.loads(msgspec.json.encode(opened)), type(opened).__name__)


def test_the_agents_store(stored):
    ((state,),), events = (rows(stored / "state.db", f"SELECT json FROM {name}") for name in ("state", "events"))
    with contextlib.closing(Store(stored, keep_for=1, keep_events=1000)) as store:
        snapshot, last = store.load()
        assert not store.losses and last == json.loads(events[-1][0])["id"]
        assert_whole(state, {"record": as_in_0_1_0(snapshot.record), "notes": snapshot.notes})
        for (text,), event in zip(events, store.events(0, 1000), strict=True):
            assert_whole(text, event)


def test_an_agent_carries_on_from_it(stored, agent):
    agent.options["state_dir"] = stored
    ids = [number for (number,) in rows(stored / "state.db", "SELECT id FROM events")]
    assert "a fan rattles" in [fault.message for fault in agent.start().verdict().faults]
    assert [event.id for event in agent.events()][: len(ids) + 1] == [*ids, ids[-1] + 1]


def test_the_mirror(stored):
    copy = mirror.read(stored / "mirror.json", "gpu017")
    text = (stored / "mirror.json").read_text()
    header = {key: json.loads(text)[key] for key in ("schema", "node")}  # `read` checks these, and doesn't return them
    assert_whole(text, header | {"record": as_in_0_1_0(copy.record), "notes": copy.notes})
    assert {tracked.code for tracked in copy.record.faults.values()} == {"xid-79", "reported"}


def test_a_lone_agents_notifications(stored):
    kept = notices._read(stored / notices.FILE)
    assert_whole((stored / notices.FILE).read_text(), kept)
    assert kept.told and kept.notices and kept.progress


def test_the_hubs_records(stored):
    records = rows(stored / "hub.db", "SELECT shelf, name, data FROM records WHERE data IS NOT NULL")
    hub = serve.Hub(HubOptions(state_dir=stored))
    with contextlib.closing(hub.store.database):
        asyncio.run(hub.store.load())
    for shelf, name, text in records:
        assert_whole(text, hub.view[RecordTable.ALL[shelf]][name])


def test_a_hub_carries_on_from_its_database(stored, lite_hub):
    events = rows(stored / "hub.db", "SELECT data FROM events ORDER BY time, seq")
    status = lite_hub.start(state_dir=stored).status()
    assert [node.state for node in status.nodes] == ["unhealthy"] * 4 + ["healthy"]
    assert status.brake.paused and status.incidents[0].hosts == "gpu[001-003]"
    for (text,), event in zip(events, lite_hub.events()[: len(events)], strict=True):
        assert_whole(text, event)


def test_the_hubs_tokens(stored):
    for role in ("operator", "reader", "fleet"):
        visitor = HubCredentials(stored).check_token(f"example-{role}-token")
        assert (visitor.name, visitor.role) == (role, role)


NEWER_TABLES = {  # which that release can't have
    "0.1.0": {
        *("measurements", "runs", "ordered-tests", "test-permits"),
        *("claims", "notes", "last_alive", "members", "node_gpus", "gpu_records", "gpu_keys"),
    },
}


def test_the_latest_files_have_something_of_everything(tmp_path):
    latest = max(RELEASES, key=lambda folder: [*map(int, folder.name.split("."))])
    stored, advice = shutil.copytree(latest, tmp_path / "stored"), "extend write.py, and run it for this release"
    shelves = rows(stored / "hub.db", "SELECT shelf FROM records WHERE data IS NOT NULL")
    assert {shelf for (shelf,) in shelves} == set(RecordTable.ALL) - NEWER_TABLES.get(latest.name, set()), advice
    assert [name for name in tables.metadata.tables if not rows(stored / "hub.db", f"SELECT * FROM {name}")] == []
    record = json.loads(rows(stored / "state.db", "SELECT json FROM state")[0][0])["record"]
    assert [key for key, value in record.items() if not value and key != "pending"] == [], advice
