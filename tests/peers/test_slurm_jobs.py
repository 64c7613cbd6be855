"""Jobs on a real Slurm never pay for a bad node."""

from agents import until

WAIT = "until [ -e go ]; do sleep 0.1; done"


def test_thirty_jobs_complete_though_a_node_goes_bad_under_them(cluster):
    bad = cluster.nodes[1]
    bad.checks["probe"]["every"] = "1h"  # no timer helps: the guard and the hooks must find it
    cluster.start(3)
    script = f"""
        echo $SLURMD_NODENAME >>started; {WAIT}
        [ -e $SLURMD_NODENAME/broken ] && exit 1
        echo $SLURM_JOB_ID $SLURMD_NODENAME >>done
    """
    jobs = [cluster.submit(script, guarded=True) for _ in range(30)]
    until(lambda: cluster.lines("started").count("n2") == 2, "two jobs on n2", 60)
    (bad.folder / "broken").touch()
    bad.probe.fail("GPU 3 fell off the bus")
    (cluster.folder / "go").touch()

    until(lambda: set(cluster.jobs().values()) == {"COMPLETED"}, "every job to complete", 200)
    done = [line.split() for line in cluster.lines("done")]
    assert sorted(job for job, _ in done) == sorted(jobs)
    assert {node for _, node in done} == {"n1", "n3"}
    assert sorted(cluster.jobs("RestartCnt").values()) == ["0"] * 28 + ["1"] * 2
    assert bad.reason == "nodevet: probe: GPU 3 fell off the bus"

    bad.checks["probe"]["every"] = "0.5s"
    bad.reload()
    bad.probe.mend()
    bad.is_in_service()
    assert cluster.run("srun", "-w", "n2", "hostname") == "n2\n"


def test_a_job_with_a_bug_fails_once_and_drains_nothing(cluster):
    (node,) = cluster.start(1)
    cluster.settle()
    drains = node.events("slurm-drained")
    jobs = [cluster.submit(f"echo {status} >>ran; exit {status}", guarded=True) for status in (3, 75)]
    for job in jobs:
        cluster.job_becomes(job, "FAILED")
    node.has_looked()
    assert sorted(cluster.lines("ran")) == ["3", "75"]
    assert (node.flags, node.events("slurm-drained")) == ({"idle"}, drains)
    assert "the node is not at fault" in cluster.lines(f"slurm-{jobs[0]}.out")[0]


def test_a_two_node_job_is_evicted_when_its_second_node_goes_bad(cluster):
    for node in cluster.nodes:
        node.tables["slurm"]["evict"] = True
    _, second, _ = cluster.start(3)
    cluster.settle()
    job = cluster.submit(f"scontrol show hostnames | xargs >>ran; {WAIT}", "-N2")
    until(lambda: cluster.lines("ran"))
    stays = cluster.submit(WAIT, "--no-requeue", "-w", "n2")
    cluster.job_begins(stays)
    second.probe.fail()
    until(lambda: len(cluster.lines("ran")) == 2, "the job to start again", 60)
    assert cluster.lines("ran") == ["n1 n2", "n1 n3"]
    (cluster.folder / "go").touch()
    until(lambda: cluster.jobs() == {job: "COMPLETED", stays: "COMPLETED"})
    assert [event.message for event in second.events("slurm-evicted")] == [f"requeued job {job}: probe: it is broken"]
    assert second.events("slurm-not-evicted")[0].message == f"left job {stays} running: it cannot be requeued"


def test_a_gpus_fault_evicts_only_the_task_that_has_it(cluster):
    (gres := cluster.folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    node = cluster.nodes[0]
    node.tables["slurm"]["evict"] = True
    gpus = [
        {"outcome": "pass", "subject": f"gpu:0000:1{n}:00", "device": {"uuid": f"GPU-{n}", "index": n}} for n in (0, 1)
    ]
    node.probe.finds(*gpus)
    cluster.start(1, "GresTypes=gpu", "NodeName=DEFAULT Gres=gpu:2", files=[gres], hooks=False)
    array = cluster.submit(f"echo $SLURM_JOB_GPUS $SLURM_ARRAY_TASK_ID >>ran; {WAIT}", "--gres=gpu:1", "--array=0-1")
    until(lambda: len(cluster.lines("ran")) == 2)
    tasks = dict(line.split() for line in cluster.lines("ran"))
    node.probe.finds(gpus[0], gpus[1] | {"outcome": "fail", "message": "GPU 1 is slow"})
    until(lambda: node.events("slurm-evicted"))
    node.has_looked()
    assert cluster.run("squeue", "-h", "-t", "running", "-o", "%i") == f"{array}_{tasks['0']}\n"
