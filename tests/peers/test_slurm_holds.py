"""A test's hold on a real Slurm: on a node with `[slurm]`, and on one that has only the hooks."""

import pytest
from agents import NODEVET, until
from guards import Commands, own_process_table
from peers.slurm import RELEASES


def add_burn(node):
    """A deep check that runs until its flag is removed, and holds its lock meanwhile."""
    burn = node.switch("burn", groups=["deep"], timeout="5m")
    burn.flag, burn.lock = node.folder / "burning", node.folder / "burn.lock"
    burn.does(f"exec 9>{burn.lock}; flock 9; touch {burn.flag}; while [ -e {burn.flag} ]; do sleep 0.1 9>&-; done")
    return burn


@pytest.mark.parametrize("cluster", RELEASES[-1:], indirect=True)  # other tests cover each release's drains and hooks
def test_a_test_waits_for_the_job_and_the_next_job_for_the_test(cluster, tmp_path):
    node, hooked = nodes = cluster.nodes[:2]
    del hooked.tables["slurm"]
    own_process_table(hooked)
    burn, other = burns = [add_burn(each) for each in nodes]
    cluster.start(2, "HealthCheckInterval=5")
    cluster.catch_up(node)
    node.is_in_service()
    guarded = f"srun sh -c 'exec {NODEVET[0]} run --one-node --endpoint {cluster.folder}/%n/agent.sock -- true'"
    script = f"srun true; touch begun; until [ -e go ]; do sleep 0.1; done; {guarded}"
    running = cluster.submit(script, "--mem=1", "--nodes=2")
    until((cluster.folder / "begun").exists, "both Prologs to end", 60)
    with Commands(tmp_path) as commands:
        tests = [commands.start("gate", "--endpoint", each.socket, "--group", "deep") for each in nodes]
        node.is_drained("nodevet: held for a test")
        queued = cluster.submit(f"[ ! -e {burn.flag} ]", "--mem=1", f"--nodelist={node.name}")
        until(lambda: all((jobs := each.verdict().jobs) and jobs.count == 1 for each in nodes), "the job to be counted")
        assert burn.runs == other.runs == 0
        (cluster.folder / "go").touch()  # its next step is guarded, and is let in all the same
        until(lambda: burn.flag.exists() and other.flag.exists(), "the tests to begin")
        assert cluster.jobs()[running] in ("COMPLETING", "COMPLETED")  # an Epilog may still be on its way out
        cluster.job_becomes(running, "COMPLETED")
        assert cluster.jobs()[queued] == "PENDING" and "drain" in node.flags
        for each in burns:
            each.flag.unlink()
        assert [test.status() for test in tests] == [0, 0]
    cluster.job_becomes(queued, "COMPLETED")
    hooked.is_in_service()

    node.tables["tests"] = {"every": "1s", "idle_for": "0.1s"}
    node.reload()
    until(burn.flag.exists, "the idle test to begin")
    assert "drain" not in node.flags
    assert cluster.attempt("flock", "--nonblock", burn.lock, "true").returncode == 1
    alone = cluster.submit(f"flock --nonblock {burn.lock} true", "--mem=1", f"--nodelist={node.name}")
    cluster.job_becomes(alone, "COMPLETED")
    assert node.events("hold-end")[1].message.endswith("a job has come")
