"""`blame --job` on a real Slurm."""

import json
import os
import pwd

import pytest
from agents import NODEVET, until
from hubs import Hub

WAIT = "until [ -e go ]; do sleep 0.1; done"
BUG = (
    """printf 'Traceback (most recent call last):\\n  File "train.py", line 3, in <module>\\nKeyError: lr\\n'; exit 1"""
)


def blame(cluster, job, *options, status=0):
    done = cluster.attempt(*NODEVET, "blame", "--json", "--job", job, *options)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    return json.loads(done.stdout)


def verdict(answer):
    return answer["culprit"], answer["nodes"], answer["suspects"]


def sources(answer):
    return [each["source"] for each in answer["answers"]]


@pytest.fixture
def hub(cluster):
    (cluster.folder / "hub").mkdir()
    hub = Hub(cluster.folder / "hub")
    hub.state_dir = hub.options["state_dir"] = cluster.nodes[0].state_dir.with_name("hub")
    for node in cluster.nodes:
        hub.enrol(node)
    yield hub.start()
    hub.close()


def test_a_bug_is_the_jobs_and_a_fault_on_the_last_node_is_found_after_a_requeue(cluster, hub):
    *_, last = cluster.start(3)
    cluster.settle()
    agents, the_hub = ("--endpoint", cluster.folder / "%n/agent.sock"), ("--endpoint", hub.socket)
    bug = cluster.submit(BUG, "-N3")
    cluster.job_becomes(bug, "FAILED")
    answer = blame(cluster, bug, *agents)
    assert (verdict(answer), answer["line"], sources(answer)) == (("job", [], []), "KeyError: lr", ["agent"] * 3)

    job = cluster.submit(f'[ "$SLURM_RESTART_COUNT" ] && exit; srun true; touch begun; {WAIT}; exit 75', "-N3")
    until((cluster.folder / "begun").exists, "every Prolog to end", 60)
    assert "still runs" in blame(cluster, job, *agents)["reason"]
    last.probe.fail("GPU 3 fell off the bus")
    last.is_drained("nodevet: probe")
    (cluster.folder / "go").touch()
    cluster.job_becomes(job, "PENDING")  # Slurm has now forgotten the run's nodes
    until(lambda: sum(event.job == job for event in hub.events("job")) == 3, "each node's record of the run")
    assert verdict(blame(cluster, job, "--config", cluster.folder / "%n/nodevet.toml", status=75)) == (
        "node",
        ["n3"],
        [],
    )

    last.probe.mend()
    cluster.job_becomes(job, "COMPLETED")
    for way, source in (agents, "agent"), (the_hub, "hub"):
        answer = blame(cluster, job, *way, status=75)
        assert (verdict(answer), sources(answer)) == (("node", ["n3"], []), [source] * 3)
        assert "GPU 3 fell off the bus" in answer["reason"]
    assert verdict(blame(cluster, bug, *the_hub)) == ("job", [], [])
    assert cluster.attempt(*NODEVET, "blame", "--job", 99).returncode == 2


def test_the_completion_log_has_each_run_and_slurm_names_a_node_that_died(cluster):
    log = "JobCompType=jobcomp/filetxt", f"JobCompLoc={cluster.folder}/completed"
    *_, last = cluster.start(3, *log, hooks=False)
    cluster.settle()
    agents = "--endpoint", cluster.folder / "%n/agent.sock"
    array = cluster.submit("exit $SLURM_ARRAY_TASK_ID", "--array=0-1", "-w", "n1")
    job = cluster.submit(WAIT, "-N2", "-w", "n2,n3")
    cluster.job_begins(job)
    last.stop()
    last.update("state=down", "reason=Not responding")
    cluster.job_becomes(job, "PENDING")
    answer = blame(cluster, job, *agents, status=75)
    assert (verdict(answer), answer["run"]["nodes"]) == (("node", ["n3"], []), ["n2", "n3"])

    until(lambda: {"FAILED", "COMPLETED"} <= set(cluster.jobs().values()), "the array to end")
    answer = blame(cluster, array, *agents)
    assert (answer["job"], answer["culprit"]) == (f"{array}_1", "job")
    assert "succeeded" in blame(cluster, f"{array}_0", *agents)["reason"]


def test_srun_reaches_the_nodes_in_service_and_a_drain_speaks_for_the_other(cluster):
    nodes = cluster.start(3, hooks=False)
    cluster.settle()
    (secret := cluster.folder / "secret").write_text("srun: error: Node failure on n1\n")
    secret.chmod(0o600)
    (home := cluster.folder / "home").mkdir()
    nobody = pwd.getpwnam("nobody")
    os.chown(home, nobody.pw_uid, nobody.pw_gid)
    script = f"touch begun; {WAIT}; ln -sf {secret} out; exit 1"
    as_nobody = "setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"
    job = cluster.run(*as_nobody, "sbatch", "--parsable", "-N3", "-D", home, "-o", "out", "--wrap", script).strip()
    until((home / "begun").exists, "the job to begin", 60)
    nodes[2].probe.fail("GPU 3 fell off the bus")
    nodes[2].is_drained("nodevet: probe")
    (home / "go").touch()
    cluster.job_becomes(job, "FAILED")

    cluster.run("ln", "-s", cluster.folder, "/run/slurm-sandbox/nodes")
    # Outside the cluster's process namespace this path leads nowhere, as for a socket that only its node sees.
    answer = blame(cluster, job, "--endpoint", "/proc/1/root/run/slurm-sandbox/nodes/%n/agent.sock", status=75)
    assert (verdict(answer), sources(answer), answer["line"]) == (("node", ["n3"], []), ["srun", "srun", "slurm"], "")
