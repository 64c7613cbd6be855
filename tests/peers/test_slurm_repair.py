"""The whole repair loop on a real Slurm: drain, wait for the job, reboot, the deep group, return."""

import pytest
from agents import until

LOST = {"outcome": "fail", "code": "lost", "message": "GPU 3 fell off the bus", "remedy": "reboot"}
DRAINED = "nodevet: probe: GPU 3 fell off the bus [needs repair]"


@pytest.fixture
def cluster(cluster):
    node = cluster.nodes[0]
    node.tables["repair"] = {"every": "0.5s"}
    node.burn_in = node.switch("burn_in", groups=["deep"], timeout="5m")
    node.burn_in.does(f"until [ -e {cluster.folder}/burnt ]; do sleep 0.1; done")
    return cluster


@pytest.mark.parametrize("diskless", [False, True], ids=["disk", "mirror"])
def test_a_node_is_rebooted_checked_and_returned(cluster, diskless):
    cluster.nodes[0].options |= {"volatile_state": diskless}
    if diskless:
        cluster.nodes[0].options["mirror"] = cluster.folder / "{node}.json"
    (node,) = cluster.start(1)
    job = cluster.submit("until [ -e go ]; do sleep 0.1; done; touch finished")
    cluster.job_begins(job)
    node.probe.finds(LOST)
    node.is_drained(DRAINED)
    until(lambda: f"still holds job {job}" in node.verdict().repair)
    assert "reboot_requested" not in node.flags

    (cluster.folder / "go").touch()
    node.go_down()
    assert (cluster.folder / "finished").exists()
    node.probe.mend()
    node.come_up(wiped=diskless)
    until(lambda: node.burn_in.runs, "the deep group")
    node.has_looked()
    node.is_drained(DRAINED)

    (cluster.folder / "burnt").touch()
    node.is_in_service()
    assert cluster.run("srun", "hostname") == "n1\n"
    assert (node.burn_in.runs, node.verdict().faults) == (1, ())


def test_a_fault_that_outlives_reboots_causes_no_loop_though_each_wipes_the_state(cluster):
    cluster.nodes[0].options |= {"volatile_state": True, "mirror": cluster.folder / "{node}.json"}
    # Slurm counts whole seconds, and takes a reboot that is asked for in the second of the last boot as done.
    # No real machine gets so far so fast, so the next reboot is held back until the boot has aged.
    booting = cluster.folder / "booting"
    cluster.nodes[0].tables["repair"]["idle_command"] = ["/usr/bin/test", "!", "-e", booting]
    (node,) = cluster.start(1)
    node.probe.finds(LOST)
    for _ in range(2):
        node.go_down()
        booting.touch()
        node.come_up(wiped=True)
        until(lambda: node.uptime > 2, "the boot to age")
        booting.unlink()
    until(lambda: [fault.clears_on for fault in node.verdict().faults] == ["operator"], "the agent to give up")
    node.has_looked()
    node.is_drained(DRAINED)
    assert not node.flags & {"reboot_requested", "reboot_issued"}


def test_with_no_mirror_a_diskless_node_is_left_to_an_operator(cluster):
    cluster.nodes[0].options["volatile_state"] = True
    (node,) = cluster.start(1, "HealthCheckInterval=2")
    node.probe.finds(LOST)
    node.is_drained(DRAINED)
    until(lambda: "would wipe" in node.verdict().repair)
    assert "reboot_requested" not in node.flags

    cluster.run("scontrol", "reboot", "n1")
    node.go_down()
    node.probe.mend()
    node.come_up(wiped=True)
    for end in (lambda: node.cli("clear", "inherited-drain"), lambda: node.update("state=resume")):
        until(lambda: [fault.code for fault in node.verdict().faults] == ["inherited-drain"])
        node.has_looked()
        node.is_drained(DRAINED)
        node.stop()
        node.wipe()  # another boot, with the hooks alone for a while
        runs = node.probe.runs
        until(lambda runs=runs: node.probe.runs >= runs + 2, "two health checks")
        node.start()
        node.becomes("unhealthy")
        assert node.reason.startswith(DRAINED)
        end()
        node.becomes("healthy")
        node.is_in_service()

        node.stop()
        node.wipe()
        node.update("state=drain", f"reason={DRAINED}")
        node.start()


def test_a_mirror_that_is_older_than_the_drain_does_not_resume_the_node(cluster):
    (shared := cluster.folder / "shared").mkdir()
    cluster.nodes[0].options |= {"volatile_state": True, "mirror": shared / "{node}.json"}
    (node,) = cluster.start(1)
    node.has_looked()
    until((mirror := shared / "n1.json").exists)
    until(lambda: b'"seen"' in mirror.read_bytes())
    away = shared.rename(cluster.folder / "unmounted")
    node.probe.finds({**LOST, "remedy": "replace"})
    node.is_drained(DRAINED)
    node.stop()
    node.machine.reboot()
    node.wipe()
    away.rename(shared)
    node.probe.mend()
    assert node.start().becomes("unhealthy").faults[0].code == "inherited-drain"
    node.is_drained(DRAINED)


def test_a_reboot_that_outlasts_the_resume_timeout_keeps_its_drain(cluster):
    (node,) = cluster.start(1, "ResumeTimeout=5", "ReturnToService=2")
    node.probe.finds(LOST)
    node.go_down()
    until(lambda: "reboot_issued" not in node.flags, "Slurm to give up", timeout=90)
    assert "drain" not in node.flags
    (node.folder / "going-down").unlink()  # slurmd starts, and the agent has not yet
    until(lambda: "drain" in node.flags, "the health check")
    assert node.reason.startswith(DRAINED)
