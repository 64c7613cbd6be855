"""Power saving on a real Slurm: the job that wakes a node lives through the node's start."""

import pytest
from agents import until


@pytest.fixture
def asleep(cluster):
    """A node that is powered down, and whose next boot has a check that fails for now."""
    node = cluster.nodes[0]
    node.options["boot_grace"] = "5m"
    (resume := cluster.folder / "resume").write_text(f"#!/bin/sh\n: >{cluster.folder}/woken\n")
    resume.chmod(0o755)
    times = "SuspendTime=3600", "SuspendTimeout=1", "ResumeTimeout=300", "SlurmctldParameters=power_save_interval=1"
    cluster.start(1, f"ResumeProgram={resume}", "SuspendProgram=/bin/true", *times, "PrologEpilogTimeout=420")
    cluster.settle()
    node.stop()
    node.update("state=power_down")
    until(lambda: node.flags & {"powering_down", "powered_down"}, "the power down", 60)
    cluster.stop_slurmd(node)
    until(lambda: "powered_down" in node.flags, "the node to be off", 60)
    node.machine.reboot()
    node.probe.fail("/gpfs is not mounted yet")
    return node


def test_the_job_that_wakes_a_node_waits_for_its_checks(cluster, asleep):
    job = cluster.submit("touch ran", "--no-requeue")
    until((cluster.folder / "woken").exists, "the ResumeProgram", 60)
    asleep.start(settled=False)
    asleep.has_looked()
    cluster.start_slurmd(asleep, "-b")
    until(lambda: f"{cluster.folder}/hooks/nodevet-prolog" in cluster.run("ps", "-ewwo", "args"), "the Prolog", 90)
    runs = asleep.probe.runs
    until(lambda: asleep.probe.runs > runs + 10)
    assert (cluster.jobs()[job], (cluster.folder / "ran").exists()) == ("RUNNING", False)
    asleep.probe.mend()
    cluster.job_becomes(job, "COMPLETED")
    assert (cluster.folder / "ran").exists()
