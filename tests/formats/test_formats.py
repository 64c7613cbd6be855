"""What each release wrote can still be opened, and nothing in it is lost. `write.py` stores a release's files."""

import asyncio
import contextlib
import json
import re
import shutil
import sqlite3
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

from nodevet.agent import database, mirror, notices
from nodevet.agent.measurements import Measurements
from nodevet.agent.store import Store
from nodevet.api import last_good, last_verdict
from nodevet.checks.notes import Notes
from nodevet.hub import ordered_tests, packing, serve
from nodevet.hub.gpu_records import NODE_GPUS, SeatedGpu
from nodevet.hub.report import index
from nodevet.hub.report.marks import Mark
from nodevet.hub.report.timeline import Timeline
from nodevet.hub.server.access import HubCredentials
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import RecordTable, restoring, tables
from nodevet.policy import Plan, Record
from nodevet.policy.effect import effect_by_check

HERE = Path(__file__).parent
RELEASES = sorted(HERE.glob("[0-9]*"), key=lambda folder: [*map(int, folder.name.split("."))])
AGENTS = sorted(file.parent for file in HERE.glob("[0-9]*/**/state.db"))
ADVICE = "extend write.py, and run it for this release: docs/develop/releasing.md"


def of(folders):
    """Runs a test on these folders, in place of every release's."""
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: str(folder.relative_to(HERE)), indirect=True)


since_0_2_0 = of(RELEASES[1:])


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """A copy: opening a database may change it."""
    copy = shutil.copytree(request.param, tmp_path / request.param.name)
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o700)  # whatever the checkout's umask was
    return copy


def rows(file, query):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        return connection.execute(query).fetchall()


def filled_tables(file):
    names = rows(file, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name for (name,) in names if rows(file, f"SELECT 1 FROM {name}")}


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


def as_written(text, snapshot):
    """The snapshot in the words of the release that wrote the text."""
    old = "cases" in json.loads(text)["record"]
    return {"record": as_in_0_1_0(snapshot.record) if old else snapshot.record, "notes": snapshot.notes}


def load_hub(stored):
    hub = serve.Hub(HubOptions(state_dir=stored))
    with contextlib.closing(hub.store.database):
        asyncio.run(hub.store.load())
    return hub.view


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


@of(AGENTS)
def test_the_agents_store(stored):
    ((state,),), events = (rows(stored / "state.db", f"SELECT json FROM {name}") for name in ("state", "events"))
    with contextlib.closing(Store(stored, keep_for=1, keep_events=1000)) as store:
        snapshot, last = store.load()
        assert not store.losses and last == json.loads(events[-1][0])["id"]
        assert_whole(state, as_written(state, snapshot))
        for (text,), event in zip(events, store.events(0, 1000), strict=True):
            assert_whole(text, event)


@of([folder / "with-hub" for folder in RELEASES[1:]])
def test_a_capped_fault_and_a_tests_hold(stored):
    with contextlib.closing(Store(stored, keep_for=1, keep_events=1000)) as store:
        record = store.load()[0].record
    assert record.cap.keeps_in and (record.work_hold.kind, record.work_hold.reason) == ("test", "a new rack")


@since_0_2_0
def test_the_agents_measurements(stored):
    ((check, text),) = rows(stored / "state.db", "SELECT name, json FROM measurements")
    with contextlib.closing(Store(stored, keep_for=1, keep_events=1000)) as store:
        kept = Measurements(store).of_check(check)
    assert_whole(text, kept)
    assert [(each.value, each.expected) for each in kept.latest if each.comparison == "outlier"] == [(320, 639.75)]
    assert [each.value for each in kept.past.values() if each.accepted] == [400]


@since_0_2_0
def test_the_last_good_configuration(stored):
    (file,) = stored.glob("last-good-*.json")
    written = json.loads(file.read_text())
    found = last_good.find(Path(written["config"]), stored)
    assert [{name: data.decode() for name, data in each.items()} for each in found] == written["versions"] != []


@since_0_2_0
def test_the_last_verdict(stored):
    (last,) = last_verdict.read_all([str(stored / "agent.sock")]).values()
    assert_whole((stored / "agent.sock.verdict").read_text(), last)
    assert last.has_config(Path("/tmp/nodevet-example/nodevet.toml"))
    assert "xid-79" in [fault.code for fault in last.standing().faults]


def test_an_agent_carries_on_from_it(stored, agent):
    agent.options["state_dir"] = stored
    ids = [number for (number,) in rows(stored / "state.db", "SELECT id FROM events")]
    assert "a fan rattles" in [fault.message for fault in agent.start().verdict().faults]
    assert [event.id for event in agent.events()][: len(ids) + 1] == [*ids, ids[-1] + 1]


def test_the_mirror(stored):
    copy = mirror.read(stored / "mirror.json", "gpu017")
    text = (stored / "mirror.json").read_text()
    header = {key: json.loads(text)[key] for key in ("schema", "node")}  # `read` checks these, and doesn't return them
    assert_whole(text, header | as_written(text, copy))
    assert {tracked.code for tracked in copy.record.faults.values()} >= {"xid-79", "reported"}


def test_a_lone_agents_notifications(stored):
    kept = notices._read(stored / notices.FILE)
    assert_whole((stored / notices.FILE).read_text(), kept)
    assert kept.told and kept.notices and kept.progress


def test_the_hubs_records(stored):
    records = rows(stored / "hub.db", "SELECT shelf, name, data FROM records WHERE data IS NOT NULL")
    view = load_hub(stored)
    for shelf, name, text in records:
        if shelf == restoring._ROW["shelf"]:
            assert_whole(text, msgspec.json.decode(text, type=restoring.Identity))
        else:
            assert_whole(text, view[RecordTable.ALL[shelf]][name])


@since_0_2_0
def test_what_the_hub_packs_into_bytes(stored):
    view = load_hub(stored)
    (one,) = view[packing.MEASUREMENTS]["gpu005"].unpack("gpu005")
    assert (one.check, one.name, one.value, one.unit, one.better) == ("bench", "speed", 412.5, "GB/s", "higher")
    assert (one.subject, one.uuid, one.tolerance) == ("gpu:0000:3b:00", "GPU-71c0d9e4", 0.25)
    assert (one.comparison, one.expected, one.against) == ("outlier", 800, "peers")
    tests = ordered_tests.describe(view[ordered_tests.ORDERED_TESTS]).nodes
    assert [each.value for each in tests["gpu005"].report.measurements] == [410] and tests["gpu018"].progress
    assert view[NODE_GPUS]["gpu004"].seated == [
        SeatedGpu(subject=one.subject, uuid="GPU-0b7f3c55", serial="1650123456789", product="NVIDIA H100 80GB HBM3")
    ]


@since_0_2_0
def test_the_reports_index(stored):
    """Its records are arrays, so a field that has moved, or a kind with another number, would be misread."""
    ((timeline, marks),) = rows(stored / "hub.db", "SELECT timeline, marks FROM report_nodes")
    ((new_marks,),) = rows(stored / "hub.db", "SELECT marks FROM report_new_marks")
    read = msgspec.msgpack.decode(timeline, type=Timeline)
    assert_whole(json.dumps(msgspec.msgpack.decode(timeline)), read)
    assert [(span.kind, span.cause, span.has_node) for span in read.spans] == [("fault", "xid-79", True)]
    (opened,), later = map(msgspec.json.Decoder(Mark).decode_lines, (marks, new_marks))
    assert (opened.does.name, opened.check, opened.subject) == ("OPEN", "kernel", "gpu:0000:3b:00")
    assert {mark.does.name for mark in later} >= {"FIRST_PASS", "OPEN", "CAP", "HOLD"}


def test_a_hub_carries_on_from_its_database(stored, lite_hub):
    events = rows(stored / "hub.db", "SELECT data FROM events ORDER BY time, seq")
    status = lite_hub.start(state_dir=stored).status()
    assert [node.state for node in status.nodes[:5]] == ["unhealthy"] * 4 + ["healthy"]
    assert status.brake.paused and "gpu[001-003]" in [incident.hosts for incident in status.incidents]
    times = {datetime.fromisoformat(json.loads(text)["time"]) for (text,) in events}  # today may be before them
    for (text,), event in zip(events, [each for each in lite_hub.events() if each.time in times], strict=True):
        assert_whole(text, event)


def test_the_hubs_tokens(stored):
    for role in ("operator", "reader", "fleet"):
        visitor = HubCredentials(stored).check_token(f"example-{role}-token")
        assert (visitor.name, visitor.role) == (role, role)


@of(RELEASES[-1:])
def test_the_latest_hub_has_something_of_everything(stored):
    shelves = {shelf for (shelf,) in rows(stored / "hub.db", "SELECT shelf FROM records WHERE data IS NOT NULL")}
    assert RecordTable.ALL.keys() - shelves == set(), ADVICE
    assert {*tables.metadata.tables, *index._metadata.tables} - filled_tables(stored / "hub.db") == set(), ADVICE


@of(RELEASES[-1:])
def test_the_latest_agents_have_something_of_everything(stored):
    names = set(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", Path(database.__file__).read_text()))
    assert names == filled_tables(stored / "state.db"), ADVICE
    snapshots = [json.loads(rows(file, "SELECT json FROM state")[0][0]) for file in stored.rglob("state.db")]
    records, notes = [each["record"] for each in snapshots], [n for each in snapshots for n in each["notes"].values()]
    for kind, found in ((Record, records), (Notes, notes)):
        assert [key for key in kind.__struct_fields__ if not any(each.get(key) for each in found)] == [], ADVICE
