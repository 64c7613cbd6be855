"""Drains, hooks and features on a real Slurm."""

import json
import uuid

import pytest
from agents import NODEVET, until
from gpu.standin import StandIn


def test_a_fault_drains_and_only_our_own_drain_is_lifted(cluster):
    (node,) = cluster.start(1, hooks=False)
    node.probe.fail('GPU 3 is "gone" | $(reboot) state=resume')
    node.is_drained("nodevet: probe: GPU 3 is 'gone' | $(reboot) state=resume")
    node.update("state=resume")  # too soon
    node.is_drained("nodevet: probe: GPU 3")
    node.probe.mend()
    node.is_in_service()

    node.update("state=drain", "reason=ADMIN SHUTDOWN")
    cluster.catch_up(node)
    for change, state in ((node.probe.fail, "unhealthy"), (node.probe.mend, "healthy")):
        change()
        node.becomes(state)
        node.has_looked()
        assert node.reason == "ADMIN SHUTDOWN"


def test_a_frozen_controller_changes_no_verdict_and_is_caught_up_with(cluster):
    cluster.nodes[0].tables["slurm"]["timeout"] = "1s"
    (node,) = cluster.start(1, hooks=False)
    with cluster.frozen_controller():
        until(lambda: node.events("slurm-trouble"))
        assert node.verdict().state == "healthy"
        node.probe.fail()
        node.becomes("unhealthy")
    node.is_drained("nodevet: probe: it is broken")


def test_a_pending_reboot_survives_a_recovery_and_the_boot_is_gated(cluster):
    cluster.nodes[0].options["boot_grace"] = "5m"
    (node,) = cluster.start(1)
    job = cluster.submit("until [ -e go ]; do sleep 0.1; done")
    cluster.job_begins(job)
    node.probe.fail()
    node.is_drained("nodevet: probe")
    cluster.run("scontrol", "reboot", "ASAP", "nextstate=resume", "n1")
    cluster.catch_up(node)
    node.probe.mend()
    node.becomes("healthy")
    node.has_looked()
    assert {"drain", "reboot_requested"} <= node.flags

    (cluster.folder / "go").touch()
    node.go_down()
    node.probe.fail("/gpfs is not mounted")
    node.come_up()
    node.is_drained("nodevet: starting")
    node.probe.mend()
    node.is_in_service()


def test_the_hooks_do_the_work_while_the_agent_is_down(cluster):
    cluster.nodes[0].probe.fail("no InfiniBand")
    (node,) = cluster.boot(1, "HealthCheckInterval=2")
    node.is_drained("nodevet: probe: no InfiniBand")  # by the health check at slurmd's start
    node.probe.mend()
    node.is_in_service()

    node.start()
    node.cli("report", "the fan rattles")
    node.is_drained("nodevet: operator: the fan rattles")
    node.stop()
    node.update("state=resume")
    node.is_drained("nodevet: operator: the fan rattles")


def test_the_prolog_saves_a_job_from_a_fault_that_no_round_has_seen(cluster):
    cluster.nodes[0].checks["probe"]["every"] = "1h"
    first, second = cluster.start(2)
    cluster.settle()
    first.probe.fail()
    job = cluster.submit("echo $SLURMD_NODENAME >>ran")
    cluster.job_becomes(job, "COMPLETED")
    assert (cluster.lines("ran"), cluster.jobs("RestartCnt")[job]) == (["n2"], "1")
    assert first.reason == "nodevet: probe: it is broken"
    assert [(event.job, event.status) for event in until(lambda: second.events("job"))] == [(job, 0)]  # the Epilog's


def test_and_from_a_check_that_hangs_just_before_it(cluster):
    cluster.nodes[0].checks["probe"] |= {"every": "1h", "timeout": "10m"}
    first, _ = cluster.start(2)
    cluster.settle()
    first.probe.does(f"until [ -e {first.folder}/go ]; do sleep 0.1; done")
    job = cluster.submit("echo $SLURMD_NODENAME >>ran")
    until(lambda: cluster.jobs()[job] == "COMPLETED", "the job to run elsewhere", 150)
    assert cluster.lines("ran") == ["n2"]
    (first.folder / "go").touch()
    first.is_in_service()


def test_slurms_prolog_error_is_taken_over_when_our_prolog_could_not_drain(cluster):
    cluster.nodes[0].tables["slurm"]["bin_dir"] = cluster.folder / "unmounted"
    cluster.nodes[0].probe.fail()
    (node,) = cluster.boot(1)
    job = cluster.submit("true")
    node.is_drained("Prolog error")
    del node.tables["slurm"]["bin_dir"]
    node.start()
    node.is_drained("nodevet: probe: it is broken")
    node.probe.mend()
    cluster.job_becomes(job, "COMPLETED")


def test_features_stand_beside_the_sites_and_outlast_a_reconfigure(cluster, tmp_path):
    nvml, clique = StandIn(tmp_path / "nvml", count=2), uuid.uuid4()
    nvml.set_all(cluster=clique.bytes, clique=4)
    cluster.nodes[1].env |= nvml.env
    cluster.nodes[1].check("gpu", "gpu", every="1s")
    _, node = cluster.start(2, "NodeName=DEFAULT Features=rack7", hooks=False)

    def shows(number):
        wanted = {"rack7", "nodevet_gpu_NVIDIA-H100-80GB-HBM3", f"nodevet_clique_{clique}.{number}"}
        until(lambda: all(set(node.show(field).split(",")) == wanted for field in ("Features", "features_act")))

    shows(4)
    assert cluster.run("srun", "-C", f"rack7&nodevet_clique_{clique}.4", "hostname") == "n2\n"
    cluster.run("scontrol", "reconfigure")
    until(lambda: len(node.events("slurm-features")) == 2)
    shows(4)
    nvml.set_all(clique=5)
    shows(5)


def test_a_maintenance_reservation_runs_its_own_jobs_and_then_the_node_is_checked(cluster):
    (node,) = cluster.start(1)
    cluster.settle()
    words = "reservationname=work", "starttime=now", "duration=60", "flags=maint", "users=root", "nodes=n1"
    cluster.run("scontrol", "create", "reservation", *words)
    assert until(lambda: node.verdict().maintenance, timeout=60).by == "slurm"
    node.probe.fail("the driver is being upgraded")
    cluster.job_becomes(cluster.submit("true", "--reservation=work", "--no-requeue", guarded=True), "COMPLETED")
    ordinary = cluster.submit("touch ran")
    cluster.run("scontrol", "delete", "reservationname=work")
    node.is_drained("nodevet: ")
    assert not (cluster.folder / "ran").exists()
    node.probe.mend()
    cluster.job_becomes(ordinary, "COMPLETED")


@pytest.mark.parametrize(
    ("lines", "about"),
    [
        ((), []),
        (
            ("SchedulerParameters=sched_interval=1", "RequeueExitHold=70-79", "PrologEpilogTimeout=65534"),
            ["SchedulerParameters", "RequeueExitHold", "PrologEpilogTimeout"],
        ),
    ],
)
def test_doctor_is_content_with_what_install_prints_and_no_less(cluster, lines, about):
    (node,) = cluster.boot(1, *lines)
    done = cluster.attempt(*NODEVET, "doctor", "--json", "--config", node.config)
    remarks = [remark["about"] for remark in json.loads(done.stdout)["remarks"] if "slurm" in remark["about"]]
    assert remarks == ["slurm", *(f"slurm.conf {key}" for key in about)]
    assert done.returncode == (2 if about else 0)
