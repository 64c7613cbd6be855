"""A hub that can't write still shows the truth, and loses nothing."""

import contextlib
import resource
import sqlite3

import psycopg
import pytest
from agents import until
from hubs import fault, metric, news, same_history


@contextlib.contextmanager
def full(hub, request):
    before = resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (8192, before[1]))
    yield
    resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def locked(hub, request):
    if url := hub.options["database"]:
        with psycopg.connect(url) as connection:
            connection.execute("LOCK TABLE fleet")
            yield
    else:
        with contextlib.closing(sqlite3.connect(hub.state_dir / "hub.db")) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


@contextlib.contextmanager
def down(hub, request):
    (server := request.getfixturevalue("postgres")).stop()
    try:
        yield
    finally:
        server.start()


@contextlib.contextmanager
def read_only(hub, request):
    with psycopg.connect(hub.options["database"], autocommit=True) as admin:
        name = admin.info.dbname
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
        admin.execute(f"SELECT pg_terminate_backend(pid) {others}")
        yield
        admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")


ON_POSTGRES = [pytest.param("postgres", each, marks=pytest.mark.peer) for each in (locked, down, read_only)]
outages = pytest.mark.parametrize(
    ("new_hub", "outage"), [("sqlite", full), ("sqlite", locked), *ON_POSTGRES], indirect=["new_hub"]
)


@outages
def test_a_bad_node_is_shown_and_no_event_is_lost(hub, agent, outage, request):
    hub.start().enrol(agent).start()
    other = hub.node("gpu001")
    hub.shows(gpu017="healthy")
    with outage(hub, request):
        for message in ("first", "second"):
            agent.client.clear(all=True)
            hub.shows(gpu017="healthy")
            agent.client.report(message)
            hub.shows(gpu017="unhealthy", gpu001="healthy")
        table = hub.cli("status").stdout
        assert "gpu017: second" in table and "cannot use" in table
        assert (metric(hub, 'nodes{state="unhealthy"}'), metric(hub, "database_up")) == (1, 0)
        assert (page := news(hub))["trouble"] and page["changes"]["cells"]["gpu017"][0] == "unhealthy"
        other.tell(fault())
        assert "cannot use" in other.permit()
        hub.node("gpu002", faults=[fault("other")])
        assert hub.cli("pause").returncode == 3
    same_history(hub, agent)
    assert len(hub.events("opened")) == 2 and agent.events("hub-trouble") and not hub.events("silent", "gap")
    assert other.permit() == ""
    agent.stop()
    hub.stop()
    assert set(hub.start().states().values()) == {"unhealthy"} and len(hub.states()) == 3


@outages
def test_a_node_that_dies_meanwhile_is_silent_and_stays_so(hub, agent, outage, request):
    hub.start(silent_after="6s").enrol(agent).start()
    hub.node("gpu001")
    hub.shows(gpu017="healthy")
    with outage(hub, request):
        hub.shows(gpu001="silent", gpu017="healthy")
    until(lambda: not hub.status().trouble, "the database")
    assert hub.states()["gpu001"] == "silent"
    assert [event.node for event in until(lambda: hub.events("silent"), "the event")] == ["gpu001"]


def test_faults_that_were_heard_meanwhile_count_for_an_incident(lite_hub, request):
    nodes = [lite_hub.start().node("gpu0"), lite_hub.node("gpu1"), lite_hub.node("gpu2")]
    with full(lite_hub, request):
        for node in nodes:
            node.tell(fault())
    assert "incident 1" in until(lambda: "cannot use" not in (why := nodes[0].permit()) and (why or "yes"), "an answer")


@pytest.mark.peer
@pytest.mark.parametrize("new_hub", ["postgres"], indirect=True)
def test_one_of_several_hubs_vouches_for_no_node_of_another(new_hub, agent, request):
    first, second = new_hub().start(), new_hub().start()
    first.enrol(agent).start()
    second.shows(gpu017="healthy")
    with psycopg.connect(first.options["database"], autocommit=True) as admin:
        leases = "SELECT name FROM records WHERE shelf = 'hubs'"
        until(lambda: admin.execute(leases).rowcount == 2, "both hubs to announce themselves")
    for hub in (first, second):
        hub.command("resume")  # a write makes it read the other's lease
    with down(first, request):
        agent.client.report("meanwhile")
        first.shows(gpu017="unhealthy")
        second.shows(gpu017="pending")
        assert second.status().causes[0].cause == "unconfirmed"
    second.shows(gpu017="unhealthy")
    same_history(second, agent)
