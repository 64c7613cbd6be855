"""A database that is deleted, emptied or replaced under a running hub."""

import contextlib
import os
import shutil
import signal
import sqlite3

import psycopg
import pytest
from agents import until
from hubs import fault

from nodevet.hub.storage.database import Database


def files(hub):
    return list(hub.state_dir.glob("hub.db*"))


def run(hub, *statements):
    url = hub.options["database"]
    with contextlib.closing(psycopg.connect(url) if url else sqlite3.connect(hub.state_dir / "hub.db")) as connection:
        for statement in statements:
            connection.execute(statement)
        connection.commit()


def recreate(hub):
    head, _, tail = hub.options["database"].partition("@/")
    name, _, query = tail.partition("?")
    with psycopg.connect(f"{head}@/postgres?{query}", autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        admin.execute(f"CREATE DATABASE {name}")


def empty_tables(hub):
    run(hub, *(f"DELETE FROM {table}" for table in ("records", "events", "fleet", "alembic_version")))


SQLITE = {
    "file-deleted": lambda hub: (hub.state_dir / "hub.db").unlink(),
    "all-deleted": lambda hub: [path.unlink() for path in files(hub)],
    "folder-deleted": lambda hub: shutil.rmtree(hub.state_dir.rename(hub.state_dir.with_name("gone"))),
    "file-emptied": lambda hub: os.truncate(hub.state_dir / "hub.db", 0),
    "log-emptied-too": lambda hub: [os.truncate(hub.state_dir / name, 0) for name in ("hub.db", "hub.db-wal")],
    "older-moved-in": lambda hub: (hub.state_dir / "older").replace(hub.state_dir / "hub.db"),
    "garbage-moved-in": lambda hub: (hub.state_dir / "garbage").replace(hub.state_dir / "hub.db"),
    "tables-emptied": empty_tables,
}
POSTGRES = {
    "recreated": recreate,
    "schema-dropped": lambda hub: run(hub, "DROP SCHEMA public CASCADE", "CREATE SCHEMA public"),
    "records-deleted": lambda hub: run(hub, "DELETE FROM records"),
}


def fill(hub):
    """Returns what must outlast the database."""
    hub.start()
    if not hub.options["database"]:
        hub.node("retired").hang_up()
        hub.stop()
        shutil.copy(hub.state_dir / "hub.db", hub.state_dir / "older")
        (hub.state_dir / "garbage").write_text("not a database\n" * 1000)
        hub.start().command("forget", hosts="retired")
    node = hub.node("gpu1", faults=[fault()])
    assert node.permit() == ""
    node.hang_up()
    hub.command("silence", hosts="gpu1", words=("kernel",), seconds=3600, wait=0)
    hub.command("pause")
    return hub.status().brake


def assert_kept(hub, brake):
    hub.stop(signal.SIGKILL)
    assert hub.start().status().brake == brake and hub.states() == {"gpu1": "unhealthy"}
    node = hub.node("gpu1", faults=[fault()])
    assert "paused" in node.permit()
    until(lambda: node.ask() and node.orders, "the order that waited")


@pytest.mark.parametrize(
    ("new_hub", "loss"),
    [
        *(pytest.param("sqlite", loss, id=name) for name, loss in SQLITE.items()),
        *(pytest.param("postgres", loss, id=name, marks=pytest.mark.peer) for name, loss in POSTGRES.items()),
    ],
    indirect=["new_hub"],
)
def test_the_present_is_put_back_and_the_loss_is_reported(hub, loss):
    brake = fill(hub)
    loss(hub)
    until(lambda: hub.status().history_lost, "the report")
    assert "History was lost" in hub.cli("status").stdout
    until(lambda: "history was lost" in hub.log, "the log's line")
    assert_kept(hub, brake)
    assert len(hub.events("history-lost")) == 1


@pytest.mark.parametrize("how", ["older", "garbage", "log"])
def test_files_that_change_in_place_lose_no_pause(lite_hub, how):
    brake = fill(hub := lite_hub)
    if how == "log":
        (hub.state_dir / "hub.db-wal").unlink()
    else:
        shutil.copy(hub.state_dir / how, hub.state_dir / "hub.db")
    hub.command("pause")
    assert_kept(hub, hub.status().brake)
    assert hub.status().brake.permits == brake.permits


@pytest.mark.parametrize(("emptied", "lost"), [("hub.db*", True), ("hub.db-shm", False)])
def test_an_emptied_index_is_not_read(tmp_path, emptied, lost):
    """Between two transactions. During one, it would end the process with SIGBUS."""
    with contextlib.closing(Database("", tmp_path)) as database:
        database.migrate()
        with database.writing() as connection:
            connection.exec_driver_sql("UPDATE fleet SET revision = 7")
        for path in tmp_path.glob(emptied):
            os.truncate(path, 0)
        with database.writing() as connection:
            assert connection.exec_driver_sql("SELECT revision FROM fleet").scalar() == (0 if lost else 7)
        assert database.lost == lost


def test_a_hub_that_is_stopped_at_once_still_puts_it_back(lite_hub):
    brake = fill(lite_hub)
    (lite_hub.state_dir / "hub.db").unlink()
    assert lite_hub.stop() == 0
    assert lite_hub.start().status().brake == brake


def test_a_backup_is_no_loss(lite_hub):
    fill(lite_hub)
    run(lite_hub, "PRAGMA wal_checkpoint(TRUNCATE)", f"VACUUM INTO '{lite_hub.folder}/backup'")
    lite_hub.command("resume")
    assert not lite_hub.status().history_lost and lite_hub.events("paused")


@pytest.mark.peer
@pytest.mark.parametrize("new_hub", ["postgres"], indirect=True)
def test_a_hub_that_missed_the_pause_does_not_undo_it(new_hub):
    knows, missed = new_hub().start(), new_hub().start()
    missed.command("resume")
    missed.process.send_signal(signal.SIGSTOP)
    until(lambda: knows.cli("pause").returncode == 0, "the pause")
    knows.process.send_signal(signal.SIGSTOP)
    recreate(knows)
    missed.process.send_signal(signal.SIGCONT)
    until(lambda: missed.status().history_lost, "the first hub to restore it")
    assert not missed.status().brake.paused
    knows.process.send_signal(signal.SIGCONT)
    until(lambda: missed.status().brake.paused, "the second hub to add the pause")
    assert knows.status().brake.paused and len(knows.events("history-lost")) == 1


def test_a_database_that_is_deleted_while_the_hub_is_stopped_is_reported(lite_hub):
    assert not lite_hub.start().status().history_lost
    lite_hub.stop()
    (lite_hub.state_dir / "hub.db").unlink()
    assert lite_hub.start().status().history_lost and len(lite_hub.events("history-lost")) == 1
