"""A test's hold on a real Slurm."""

from agents import NODEVET, until
from guards import Commands


def test_a_test_waits_for_the_job_and_the_next_job_for_the_test(cluster, tmp_path):
    node, flag = cluster.nodes[0], cluster.folder / "burning"
    burn = node.switch("burn", groups=["deep"], timeout="5m")
    burn.does(f"touch {flag}; while [ -e {flag} ]; do sleep 0.1; done")
    cluster.start(1)
    cluster.settle()
    step = f"{cluster.folder}/step"
    guarded = f"{NODEVET[0]} run --endpoint {node.socket} -- touch {step}"
    running = cluster.submit(f"until [ -e go ]; do sleep 0.1; done; {guarded}", "--mem=1")
    cluster.job_begins(running)
    with Commands(tmp_path) as commands:
        test = commands.start("gate", "--endpoint", node.socket, "--group", "deep")
        node.is_drained("nodevet: held for a test")
        queued = cluster.submit(f"[ ! -e {flag} ]", "--mem=1")
        until(lambda: (jobs := node.verdict().jobs) and jobs.count == 1, "the job to be counted")
        assert burn.runs == 0
        (cluster.folder / "go").touch()  # its next step is guarded, and is let in all the same
        until(flag.exists, "the test to begin")
        assert cluster.jobs() == {running: "COMPLETED", queued: "PENDING"} and "drain" in node.flags
        flag.unlink()
        assert test.status() == 0
        cluster.job_becomes(queued, "COMPLETED")

        node.options["mode"] = "observe"  # in which a test gives way
        node.reload()
        test = commands.start("test", "--endpoint", node.socket)
        until(flag.exists, "the second test to begin")
        assert "drain" not in node.flags
        cluster.job_becomes(cluster.submit(f"! pgrep -f '^/bin/sh {burn.script}'", "--mem=1"), "COMPLETED")
        assert test.status() == 3 and "gave way" in test.stdout + test.stderr
    assert node.events("hold-end")[-1].message.endswith("a job has come")
