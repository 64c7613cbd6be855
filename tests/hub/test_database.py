"""The schema, and what only several hubs on PostgreSQL can show."""

import contextlib
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from agents import nodevet, until
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from guards import own_process_table
from hubs import fault

from nodevet.errors import StoreError
from nodevet.hub.storage import Database, tables

several = pytest.mark.parametrize("new_hub", [pytest.param("postgres", marks=pytest.mark.peer)], indirect=True)


def test_the_migrations_give_todays_schema(hub):
    database = Database(hub.options["database"], hub.folder)
    database.migrate()
    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    database.close()


def test_what_is_wrong_with_a_database_is_said(lite_hub):
    def refusal(*args):
        done = nodevet("hub", "--config", lite_hub.write(), *args)
        assert done.returncode in (2, 3)
        assert "Traceback" not in done.stderr
        assert "s3cret" not in done.stderr
        return done.stderr

    lite_hub.start()
    assert "several hubs need PostgreSQL" in refusal("--endpoint", lite_hub.folder / "other.sock")
    lite_hub.stop()
    with sqlite3.connect(lite_hub.state_dir / "hub.db") as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    connection.close()
    assert "newer nodevet" in refusal()
    lite_hub.options["database"] = "mysql://u:s3cret@db/x"
    assert "must be a URL such as" in refusal()
    lite_hub.options["database"] = f"postgres://u:s3cret@/x?host={lite_hub.folder}"
    assert "cannot use PostgreSQL's database x" in refusal()


@several
def test_200_nodes_asking_two_hubs_at_once_never_exceed_the_cap(new_hub):
    with ThreadPoolExecutor(200) as pool:
        hubs = list(pool.map(lambda hub: hub.start(), [new_hub(), new_hub()]))  # both migrate at once
        nodes = list(pool.map(lambda n: hubs[n % 2].node(f"gpu{n}", faults=[fault(f"code-{n}")]), range(200)))
        for expected in (10, 10, 10, 10, 0):  # 5% at once, and 20% an hour
            refusals = list(pool.map(lambda node: node.permit("evict"), nodes))
            granted = [node for node, refusal in zip(nodes, refusals, strict=True) if not refusal]
            assert len(granted) == expected
            for node in granted:
                node.tell()
                nodes.remove(node)


@several
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_other_hub_takes_over_and_finds_the_dead(new_hub, agent, how):
    first, second = (new_hub().start(silent_after="6s") for _ in range(2))
    second.process.send_signal(signal.SIGTERM)
    second.process.wait()
    first.enrol(agent).tables["fleet"]["endpoint"] = [first.socket, second.socket]
    own_process_table(agent)
    agent.start()
    first.shows(gpu017="healthy")
    second.start()
    assert second.command("maintenance", hosts="gpu017", seconds=600).done == "gpu017"
    first.node("gpu001")
    first.process.send_signal(how)
    agent.client.report("while its hub is away")
    second.shows(gpu017="unhealthy", gpu001="silent")
    if how == signal.SIGSTOP:
        first.process.send_signal(signal.SIGCONT)
        first.shows(gpu017="unhealthy", gpu001="silent")
    assert [event.node for event in second.events("silent")] == ["gpu001"]
    until(lambda: [e.id for e in second.events(node="gpu017") if e.id] == [e.id for e in agent.events()], "the events")


@several
@pytest.mark.parametrize("restart", [True, False])
def test_what_a_stopped_hub_has_heard_does_not_outweigh_the_next_report(new_hub, restart):
    first = new_hub().start()
    first.node("gpu1", faults=[fault()])
    with psycopg.connect(first.options["database"], autocommit=True) as database:

        def leases():
            return set(database.execute("SELECT name FROM records WHERE shelf = 'hubs' AND data IS NOT NULL"))

        its_own = until(leases, "the hub's lease")
        other = None if restart else new_hub().start()
        assert first.stop() == 0
        assert not its_own & leases()  # or a slow start would outlast it
    successor = other or first.start()
    successor.node("gpu1")
    assert successor.states() == {"gpu1": "healthy"}


@several
def test_while_postgresql_is_down_there_is_no_permit_and_no_live_node_falls_silent(hub, postgres, agent):
    hub.start(silent_after="6s")
    hub.enrol(agent).start()
    hub.shows(gpu017="healthy")
    hub.node("dead")
    postgres.stop()
    try:
        agent.client.report("meanwhile")
        until(lambda: agent.events("hub-trouble"), "the agent to be turned away")
        assert "may be out of date" in hub.cli("status").stdout
        assert hub.cli("pause").returncode == 3
        hub.shows(dead="silent")  # so the outage has outlasted silent_after
    finally:
        postgres.start()
    hub.shows(gpu017="unhealthy")
    assert len(until(lambda: hub.events("opened"), "the event")) == 1
    assert [event.node for event in hub.events("silent")] == ["dead"]


@pytest.mark.peer
def test_a_connection_that_broke_in_a_batch_is_dropped_without_a_traceback(postgres, tmp_path, caplog):
    with contextlib.closing(Database(postgres.new_database(), tmp_path)) as database:
        with pytest.raises(StoreError, match="pipeline mode"), database.transaction() as connection:
            connection.exec_driver_sql("SELECT 1")
            # A server that quits during a batch sometimes leaves psycopg like this.
            libpq = connection.connection.driver_connection.pgconn
            libpq.enter_pipeline_mode()
            libpq.send_query_params(b"SELECT 1", None)
            connection.exec_driver_sql("SELECT 1")
        with database.transaction() as connection:
            assert connection.exec_driver_sql("SELECT 2").scalar_one() == 2
    assert caplog.text == ""


@several
def test_a_hub_that_alone_loses_the_database_sends_its_nodes_away(new_hub, agent):
    first, second = new_hub(), new_hub().start(silent_after="6s")
    admin = psycopg.connect(url := second.options["database"], autocommit=True)
    with admin:
        admin.execute("CREATE ROLE doomed SUPERUSER LOGIN")
        first.start(silent_after="6s", database=url.replace("nodevet@", "doomed@"))
        link = agent.folder / "second.sock"
        first.enrol(agent).tables["fleet"]["endpoint"] = [first.socket, link]
        agent.start()
        first.shows(gpu017="healthy")
        link.symlink_to(second.socket)
        first.node("gpu001")
        admin.execute("ALTER ROLE doomed NOLOGIN")
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'doomed'")
    second.shows(gpu001="silent")
    assert [event.node for event in second.events("silent")] == ["gpu001"]
