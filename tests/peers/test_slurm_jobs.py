"""Jobs on a real Slurm never pay for a bad node."""

from agents import NODEVET, until
from gpu.standin import StandIn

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
        node.tables["slurm"]["evict"] = node.checks["probe"]["evict"] = True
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
    until(lambda: f"job {job} was requeued; at fault: node" in [event.message for event in second.events("job")])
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
    node.probe.finds(gpus[0], gpus[1] | {"outcome": "fail", "message": "GPU 1 is slow", "remedy": "reset_gpu"})
    until(lambda: node.events("slurm-evicted"))
    node.has_looked()
    assert cluster.run("squeue", "-h", "-t", "running", "-o", "%i") == f"{array}_{tasks['0']}\n"


def test_an_unguarded_job_that_exits_75_does_not_loop(cluster):
    cluster.nodes[0].tables["slurm"]["max_requeues"] = 1
    cluster.start(1)
    job, once = cluster.submit("echo >>ran; exit 75"), cluster.submit("echo >>once; exit 75", "--no-requeue")
    until(lambda: cluster.jobs() == {job: "FAILED", once: "FAILED"}, "both to fail", 60)
    assert (len(cluster.lines("ran")), len(cluster.lines("once"))) == (2, 1)


def test_a_task_that_exits_75_is_requeued_without_the_rest_of_its_array(cluster):
    cluster.start(1)
    last = '[ "$SLURM_ARRAY_TASK_ID" = 1 ] && [ -z "$SLURM_RESTART_COUNT" ] && exit 75'  # it has the array's own id
    cluster.submit(f"echo $SLURM_ARRAY_TASK_ID >>ran; {last}; {WAIT}", "--array=0-1")
    until(lambda: cluster.lines("ran").count("1") == 2, "the task to start again", 60)
    (cluster.folder / "go").touch()
    until(lambda: set(cluster.jobs().values()) == {"COMPLETED"})
    assert sorted(cluster.lines("ran")) == ["0", "1", "1"]


def test_no_job_loops_under_the_requeue_exit_of_an_earlier_install(cluster):
    cluster.nodes[0].tables["slurm"]["max_requeues"] = 0
    cluster.start(1, "RequeueExit=75")
    job = cluster.submit("echo >>ran; exit 75")
    until(lambda: cluster.lines("ran") and cluster.jobs()[job] in ("PENDING", "REQUEUE_HOLD"), "the job to end")
    assert cluster.jobs("PriorityLong")[job] == "0"


def test_the_history_tells_a_cancelled_or_timed_out_job_from_a_success(cluster):
    (node,) = cluster.start(1)
    late, cancelled = cluster.submit(WAIT, "--time=10"), cluster.submit(WAIT)
    cluster.job_begins(late)
    cluster.job_begins(cancelled)
    cluster.run("scontrol", "update", f"jobid={late}", "endtime=now+5")
    cluster.run("scancel", cancelled)
    good = cluster.submit("true")
    until(lambda: len(node.events("job")) == 3, "three outcomes", 120)
    assert {event.job: (event.status, event.message) for event in node.events("job")} == {
        late: (None, f"job {late} timed out"),
        cancelled: (None, f"job {cancelled} was cancelled"),
        good: (0, f"job {good} succeeded"),
    }


def test_what_a_job_leaves_on_a_gpu_is_named_and_ended_only_once_the_job_is_over(cluster):
    [node] = cluster.boot(1, hooks=False)
    nvml, root = StandIn(cluster.folder / "driver/usr/lib", count=1), cluster.folder / "root"
    root.mkdir()
    (root / "proc").symlink_to("/proc")
    node.options |= {"root": root, "driver_root": cluster.folder / "driver"}
    node.tables.clear()
    node.check("gpu", "gpu", fail_after=1, end_leftovers=True, every="1h")
    # It ends with the cluster's namespace.
    cluster.run_beside_jobs("sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *NODEVET, "serve", "--config", node.write())
    until(lambda: node.cli("gate").returncode == 0, "the agent", 60)

    def faults():
        return [fault.message for fault in node.client.run().faults]

    def lives():
        return cluster.run_beside_jobs("sh", "-c", f"grep -s sleeping /proc/{pid}/status; true") != ""

    job = cluster.submit(f"(setsid sleep 600 >/dev/null 2>&1 & echo $! >pid); touch began; {WAIT}")
    until((cluster.folder / "began").exists, "the job", 60)
    [pid] = cluster.lines("pid")
    nvml.set(0, processes=1, pids=[pid])
    assert faults() == []
    node.cli("silence", "gpu", "--for", "1h")
    (cluster.folder / "go").touch()
    cluster.job_becomes(job, "COMPLETED")
    assert until(faults, "the step daemon to end", 60)[0].endswith(f"left: sleep (pid {pid})") and lives()
    node.cli("silence", "gpu", "--end")
    faults()
    until(lambda: not lives(), "the process to end")
