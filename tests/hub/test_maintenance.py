"""`fleet maintenance`, and the jobs that still run."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from guards import Commands, own_process_table
from hubs import metric, news

from nodevet.api.fleet import Receipt
from nodevet.api.job_waiting import with_job_counts
from nodevet.model import JobCount, JobCountState, Maintenance

ORDER = "--for", "1h", "--reason", "firmware"
IDLE = JobCount.of(0, "jobs", kept_out=True)


@pytest.fixture
def commands(tmp_path):
    with Commands(tmp_path) as commands:
        yield commands


@pytest.fixture
def two(lite_hub, new_agent):
    lite_hub.start(silent_after="6s")
    agents = [lite_hub.enrol(new_agent(), name) for name in ("gpu1", "gpu2")]
    for agent in agents:
        own_process_table(agent)
        agent.start()
    lite_hub.shows(gpu1="healthy", gpu2="healthy")
    return agents


def wait(commands, hub, hosts, *more):
    return commands.start("fleet", "maintenance", "--endpoint", hub.socket, *ORDER, *more, "--wait", hosts)


def an_hour(**fields):
    return Maintenance(datetime.now(UTC) + timedelta(hours=1), **fields)


def obey(node, **verdict):
    """Answers the hub's next order, with a verdict in maintenance."""
    until(lambda: node.ask() and node.orders, "the order")
    node.tell(**{"state": "pending", "maintenance": an_hour()} | verdict)
    node.carry_out(node.orders.pop())


def test_a_node_with_jobs_is_not_done_and_the_wait_outlasts_the_hub(lite_hub, two, commands):
    hub, jobs = lite_hub, [commands.job(two[1]) for _ in range(2)]
    done, _, busy = hub.cli("maintenance", "gpu[1-2]", *ORDER, "--wait", "30s").stdout.splitlines()
    assert done == "done: gpu1"
    assert busy == "2 jobs still run (counting jobs under `nodevet run` or `hq guard`): gpu2"
    assert f"In maintenance, {busy}" in hub.cli("status").stdout
    assert "2 jobs still run" in news(hub)["changes"]["panels"]["causes"]
    receipt = json.loads(hub.cli("maintenance", "@all", *ORDER, "--json").stdout)
    assert receipt["done"] == "gpu1"
    assert {each["hosts"]: each["count"] for each in receipt["jobs"]} == {"gpu1": 0, "gpu2": 2}

    waiting = wait(commands, hub, "gpu[1-2]", "--json")
    waiting.says("2 jobs still run")
    hub.stop()
    waiting.says("unknown")
    jobs[0].end()
    hub.start()
    waiting.says("1 job still runs")
    jobs[1].end()
    assert (waiting.status(), json.loads(waiting.stdout)["done"]) == (0, "gpu[1-2]")


def test_neither_a_silent_node_nor_an_ended_maintenance_is_a_success(lite_hub, two, commands):
    commands.job(two[0])
    waiting = wait(commands, lite_hub, "gpu[1-2]")
    waiting.says("1 job still runs")
    two[0].client.maintenance(None)
    assert waiting.status() == 1
    assert waiting.stdout.startswith("done: gpu2\nno longer in maintenance: gpu1\n")

    two[1].stop()  # it was idle when it was last heard
    lite_hub.shows(gpu2="silent")
    assert lite_hub.status().nodes[1].jobs.count is None
    waiting = wait(commands, lite_hub, "gpu2", "--timeout", "5s")
    assert waiting.status() == 3
    assert "unknown (the node is silent): gpu2" in waiting.stdout


def test_an_older_agent_or_hub_is_not_taken_for_idle(lite_hub, commands):
    node = lite_hub.start().node("gpu1")
    waiting = wait(commands, lite_hub, "gpu1")
    obey(node)
    assert waiting.status() == 3
    assert waiting.stdout == "the number of jobs is unknown (the agent is too old to count jobs): gpu1\n"

    receipt = with_job_counts(Receipt(done="gpu[1-2]"))
    assert (receipt.done, [(each.state, each.hosts) for each in receipt.jobs]) == ("", [("unsupported", "gpu[1-2]")])


def test_an_order_that_is_overtaken_is_no_success(lite_hub, commands):
    node = lite_hub.start().node("gpu1")
    waiting = wait(commands, lite_hub, "gpu1", "--wait", "1m")
    until(lambda: node.ask() and node.orders, "the order")
    lite_hub.command("maintenance", hosts="gpu1", seconds=0, wait=0)
    assert (waiting.status(), waiting.stdout) == (1, "no longer in maintenance: gpu1\n")


def test_a_reservation_is_shown_as_maintenance_until_an_order_replaces_it(lite_hub, commands):
    hub = lite_hub.start(silent_after="1h")
    reserved = an_hour(by="slurm", reason="a reservation", admits_jobs=True)
    node = hub.node("gpu1", maintenance=reserved, jobs=JobCount(state=JobCountState.ADMITTING, count=3))
    status = hub.status()
    assert [(each.state, each.cause, each.message) for each in status.causes] == [
        ("healthy", "maintenance", "a reservation")
    ]
    assert (status.counts["healthy"], status.not_returned, status.would_drain) == (1, "", "")
    assert (metric(hub, "nodes_in_maintenance"), metric(hub, 'nodes_out{state="pending"}')) == (1, 0)
    assert news(hub)["changes"]["cells"]["gpu1"][3] == "maintenance"

    waiting = wait(commands, hub, "gpu1", "--wait", "0s")
    waiting.says("has not answered yet")
    obey(node, jobs=IDLE)
    assert waiting.status() == 0
    assert not hub.status().nodes[0].maintenance.admits_jobs


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("--wait 0s gpu1 --for 1h --reason x", 0),
        ("gpu1 --for 1h --reason x --wait 0", 0),
        ("gpu1 --for 1h --wait=0s --reason --wait", 0),
        ("gpu1 --end --reason x --wait 0s", 0),
        ("--wait gpu1 --for 1h --reason x --wait 0s", 3),
        ("gpu1 --wait --for 1h --reason x --wait 0s", 3),
        ("--wait 0s --for 1h --reason x --wait -- gpu1", 3),
        ("gpu1 --for 1h --reason x --wait 0s --wait", 3),
        ("gpu1 --end --reason x --wait", 2),
        ("gpu1 --for 1h --reason x --wait 30x", 2),
    ],
)
def test_wait_takes_a_duration_or_stands_alone(lite_hub, words, status):
    lite_hub.start().node("gpu1")  # it never answers, so only a wait for its jobs fails
    done = lite_hub.cli("maintenance", "--timeout", "2s" if status == 3 else "1m", *words.split())
    assert done.returncode == status, done.stderr
    assert ("30x" in words) == ("is not a duration" in done.stderr)
