"""A store that is deleted, emptied, read-only, or from the last release."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from agents import until

from nodevet.agent.store import Store, peek

RELEASED = Path(__file__).parents[1] / "formats/0.1.0/state.db"
BOUND_BY_MODES = () if os.geteuid() else ("setpriv", "--bounding-set=-dac_override")


def sql(store, statement):
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(statement).fetchall()


def codes(agent):
    return {fault.code for fault in agent.verdict().faults}


LOSSES = {
    "deleted": Path.unlink,
    "emptied": lambda store: store.write_bytes(b""),
    "deleted with its journal": lambda store: [file.unlink() for file in store.parent.glob("state.db*")],
    "without its state": lambda store: sql(store, "DELETE FROM state"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_while_the_agent_is_down_is_reported_until_it_is_cleared(agent, loss):
    agent.start().stop()
    LOSSES[loss](agent.state_dir / "state.db")
    (fault,) = agent.start().verdict().faults
    assert (fault.code, fault.severity) == ("store-corrupt", "warning") and "faults may be lost" in fault.message
    agent.stop(signal.SIGKILL)
    assert agent.start().client.clear("store-corrupt").verdict.state == "healthy"
    agent.stop()
    assert codes(agent.start()) == set()


@pytest.mark.parametrize("loss", ["deleted", "emptied"])
def test_a_loss_in_the_folder_of_0_1_0_is_reported(agent, loss):
    agent.state_dir.mkdir()
    (agent.state_dir / "state.lock").touch()
    LOSSES[loss](Path(shutil.copy(RELEASED, agent.state_dir)))
    assert codes(agent.start()) == {"store-corrupt"}


def test_a_first_start_and_a_diskless_boot_are_no_loss(agent):
    assert codes(agent.start()) == set()
    agent.stop()
    shutil.rmtree(agent.state_dir)
    agent.state_dir.mkdir()  # as systemd does
    assert codes(agent.start()) == set()


@pytest.mark.parametrize("loss", ["deleted", "emptied", "with its folder"])
@pytest.mark.parametrize("then", ["a check runs", "it is stopped"])
def test_a_running_agent_writes_back_what_it_knows(agent, loss, then):
    agent.switch()
    agent.start().client.report("it is broken", code="broken")
    history = agent.events()
    LOSSES.get(loss, lambda store: shutil.rmtree(store.parent))(agent.state_dir / "state.db")
    if then == "a check runs":
        agent.client.run()
    agent.stop(signal.SIGKILL if then == "a check runs" else signal.SIGTERM)
    assert codes(agent.start()) == {"broken", "store-corrupt"}
    assert agent.events()[: len(history)] == history


def test_an_agent_with_nothing_to_do_notices_a_loss(agent):
    agent.start()
    (agent.state_dir / "state.db").unlink()
    until(lambda: codes(agent) == {"store-corrupt"}, "the report")


def test_a_store_that_is_only_touched_or_copied_is_no_loss(agent):
    agent.start()
    store = agent.state_dir / "state.db"
    shutil.copy(store, store.with_name("copy")).replace(store)
    assert [fault.code for fault in agent.client.report("it is broken").verdict.faults] == ["reported"]


@pytest.mark.parametrize("what", ["state.db", "*"])
@pytest.mark.parametrize("running", [False, True])
def test_read_only_files_are_caught_up_with_at_the_latest_at_a_stop(agent, what, running):
    agent.start(prefix=BOUND_BY_MODES).client.report("stored in time", code="early")
    if not running:
        agent.stop()
    modes = {path: path.stat().st_mode for path in (*agent.state_dir.glob(what), agent.state_dir)}
    for path, mode in modes.items():
        path.chmod(mode & 0o555)
    if not running:
        agent.start(prefix=BOUND_BY_MODES)
    agent.client.report("while it was read-only", code="late")
    assert codes(agent) == {"early", "late", "store-unwritable"}
    for path, mode in modes.items():
        path.chmod(mode)
    assert agent.stop() == 0
    assert codes(agent.start()) == {"early", "late"}
    assert [event.code for event in agent.events("opened")] == ["early", "late"]


def test_a_store_of_schema_1_is_upgraded_by_its_first_write_and_no_sooner(tmp_path):
    path = shutil.copy(RELEASED, tmp_path)
    with closing(Store(tmp_path, 1e9, 1000)) as store:
        snapshot, _ = store.load()
        events = store.events(0, 1000)
        assert peek(tmp_path) == snapshot and snapshot.record.boot_id
        assert sql(path, "PRAGMA user_version") == [(1,)]
        with pytest.raises(AttributeError):
            store.save(b"{}", [None])  # it fails after the state is written
        assert sql(path, "PRAGMA user_version") == [(1,)] and peek(tmp_path) == snapshot
        store.save(b"{}", [])
        assert sql(path, "PRAGMA user_version") == [(2,)] and not peek(tmp_path).record.boot_id
        assert store.events(0, 1000) == events and len(events) == len(sql(path, "SELECT id FROM events"))


def test_an_older_store_that_is_copied_over_a_running_agents_is_reported(agent):
    older = shutil.copy(agent.start().state_dir / "state.db", agent.folder / "older")
    agent.client.report("a fan rattles")
    shutil.copy(older, agent.state_dir / "state.db")
    agent.client.report("a cable is loose")
    agent.stop()
    ids = [event.id for event in agent.start().events()]
    assert codes(agent) == {"reported", "reported-2", "store-corrupt"} and ids == [*range(ids[0], ids[-1] + 1)]
