"""`maintenance --wait` and `fleet maintenance --wait` on a real Slurm."""

import json

import pytest
from agents import until
from guards import Commands

FOR_AN_HOUR = "--for", "1h", "--reason", "firmware"


@pytest.fixture
def commands(tmp_path):
    with Commands(tmp_path) as commands:
        yield commands


def begin_job(cluster, node, name):
    job = cluster.submit(f"until [ -e {name} ]; do sleep 0.1; done", "-w", node.name, "--mem=1")
    cluster.job_begins(job)
    return job


def test_the_fleet_waits_for_the_last_job(cluster, lite_hub, commands):
    lite_hub.start()
    for node in cluster.nodes:
        lite_hub.enrol(node)
    busy, _ = cluster.start(2)
    cluster.settle()
    begin_job(cluster, busy, "first")
    last = begin_job(cluster, busy, "last")
    lines = lite_hub.cli("maintenance", "n[1-2]", *FOR_AN_HOUR, "--wait", "30s").stdout.splitlines()
    assert (lines[0], lines[-1]) == ("done: n2", "2 jobs still run (counting jobs in Slurm): n1")

    waiting = commands.start("fleet", "maintenance", "--endpoint", lite_hub.socket, *FOR_AN_HOUR, "--wait", "n[1-2]")
    waiting.says("2 jobs still run")
    cluster.run("scontrol", "suspend", last)  # once the other job has ended, Slurm shows the node as idle
    (cluster.folder / "first").touch()
    waiting.says("1 job still runs")
    cluster.run("scontrol", "resume", last)
    (cluster.folder / "last").touch()
    assert waiting.status() == 0
    assert (waiting.stdout.splitlines()[0], cluster.jobs()[last]) == ("done: n[1-2]", "COMPLETED")


def test_an_order_replaces_a_reservation_that_lets_jobs_in(cluster, lite_hub):
    lite_hub.start().enrol(cluster.nodes[0])
    (node,) = cluster.start(1)
    cluster.settle()
    reservation = "starttime=now", "duration=60", "users=root", "flags=maint", "nodes=n1"
    cluster.run("scontrol", "create", "reservation", *reservation)
    until(lambda: [each.state for each in lite_hub.status().jobs] == ["admitting"], "the reservation")
    assert [(each.state, each.cause) for each in lite_hub.status().causes] == [("healthy", "maintenance")]
    done = lite_hub.cli("maintenance", "n1", *FOR_AN_HOUR, "--wait")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "done: n1")
    assert "drain" in node.flags
    assert not node.verdict().maintenance.admits_jobs


def test_a_controller_that_does_not_answer_gives_no_count(cluster, commands):
    cluster.nodes[0].tables["slurm"]["timeout"] = "2s"
    (node,) = cluster.start(1, hooks=False)
    with cluster.frozen_controller():
        done = node.cli("maintenance", *FOR_AN_HOUR, "--wait", "--timeout", "2s", "--json")
        jobs = json.loads(done.stdout)["verdict"]["jobs"]
        assert (done.returncode, jobs["count"]) == (3, None)
        waiting = commands.start("maintenance", "--endpoint", node.socket, *FOR_AN_HOUR, "--wait")
        waiting.says("unknown (sinfo")
    assert waiting.status() == 0
    assert "drain" in node.flags

    node.options["mode"] = "observe"
    node.reload()
    until(lambda: node.verdict().jobs.state == "admitting", "the count to be disbelieved")
