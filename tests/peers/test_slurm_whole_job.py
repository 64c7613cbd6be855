"""`nodevet run -- srun` on a real Slurm. The agents don't drain, so that all that happens is the guard's doing."""

import contextlib
import os
import signal
import sys

import pytest
from agents import NODEVET, until
from peers.slurm import RELEASES, new_cluster

WAIT = "echo $SLURMD_NODENAME >>began; until [ -e go ]; do sleep 0.1; done"
ON_N2 = '[ "$SLURMD_NODENAME" = n2 ]'


class Site:
    def __init__(self, cluster):
        self.cluster, self.nodes = cluster, cluster.nodes
        self.job = ""

    def submit(self, task, options="", *sbatch, srun="", after='echo "status $?"'):
        (self.cluster.folder / "task").write_text(task)
        guard = f"{NODEVET[0]} run --endpoint {self.cluster.folder}/%n/agent.sock {options}"
        self.job = self.cluster.submit(f"{guard} -- srun {srun} /bin/sh task; {after}", "-N3", *sbatch)

    def begun(self, count=3):
        until(lambda: len(self.cluster.lines("began")) >= count or self.status, "the tasks to begin", 60)
        assert not self.status, self.output

    def go(self):
        (self.cluster.folder / "go").touch()

    @property
    def output(self):
        return "\n".join(self.cluster.lines(f"slurm-{self.job}.out"))

    @property
    def status(self):
        return self.output.rpartition("\n")[2].partition("status ")[2] if "\nstatus " in f"\n{self.output}" else ""

    def ends(self, status, *words):
        until(lambda: self.status, "the guard to end", 90)
        assert self.status == str(status) and all(each in self.output for each in words), self.output

    def outcomes(self):
        return {n.name: [(e.status, e.culprit) for e in n.events("job") if e.job == self.job] for n in self.nodes[:3]}

    def guards_of(self, node):
        found = []
        for pid in self.cluster.processes_of(node):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
                words = file.read().split("\0")
                found += [pid] if words[0] != "srun" and any("node_guard_main" in word for word in words) else []
        return found

    def tidy(self):
        self.cluster.run("scancel", "--user=root")
        until(lambda: not self.cluster.run("squeue", "-h"), "the jobs to end", 60)
        for name in ("began", "go"):
            (self.cluster.folder / name).unlink(missing_ok=True)
        for node in self.nodes:
            node.probe.mend()
        until(lambda: all(node.verdict().state == "healthy" for node in self.nodes))


def start(cluster, *conf, **options):
    (gres := cluster.folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    for node in cluster.nodes:
        node.tables.clear()
        node.checks["probe"]["every"] = "1s"
    cluster.start(4, "GresTypes=gpu", "NodeName=DEFAULT Gres=gpu:2", *conf, files=[gres], **options)
    return Site(cluster)


@pytest.fixture(scope="module", params=RELEASES)
def shared_site(request):
    with new_cluster(4, request.param) as cluster:
        yield start(cluster, hooks=False)


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.tidy()


def test_a_good_job_sees_no_guard_and_survives_its_warning(site):
    show = 'echo "$SLURM_PROCID of $SLURM_NTASKS has GPU $CUDA_VISIBLE_DEVICES"'
    shape = "--ntasks-per-node=2", "--gpus-per-task=1"
    site.submit(f"trap '' USR1; {show}; {WAIT}", "--kill-on-fault", *shape)
    site.begun(6)
    [guard] = site.guards_of(site.nodes[1])
    with open(f"/proc/{guard}/environ") as environment:
        assert "SLURM_STEP_GPUS=0,1" in environment.read().split("\0")
    site.cluster.run("scancel", "--signal=USR1", site.job)
    site.go()
    site.ends(0, "5 of 6 has GPU")
    assert "nodevet" not in site.output and "error" not in site.output
    assert site.outcomes() == {node: [(0, None)] for node in ("n1", "n2", "n3")}
    assert site.guards_of(site.nodes[1]) == []


def test_it_starts_only_if_every_node_may_work(site):
    site.nodes[2].probe.fail()
    site.nodes[2].becomes("unhealthy")
    site.submit(WAIT)
    site.ends(75, "the job was not started: n3: ", "probe: it is broken")
    assert site.cluster.lines("began") == []


def test_a_failure_is_put_down_to_the_one_bad_node(site):
    site.submit(f"{WAIT}; exit 1")
    site.begun()
    site.nodes[2].probe.fail()
    site.go()
    site.ends(75, "failed with status 1; n3 is at fault: probe: it is broken")
    assert site.outcomes() == {"n1": [(1, None)], "n2": [(1, None)], "n3": [(1, "node")]}


def test_observe_mode_names_the_node_and_leaves_the_status(site):
    bad = site.nodes[2]
    bad.checks["probe"]["mode"] = "observe"
    try:
        bad.reload()
        bad.probe.fail()
        until(lambda: bad.verdict().faults)
        site.submit("exit 3", "--kill-on-fault")
        site.ends(3, "failed with status 3; n3 is at fault: probe: it is broken")
        assert "avoid" not in site.output
    finally:
        del bad.checks["probe"]["mode"]
        bad.reload()


def test_a_bug_stays_the_jobs_own_whatever_it_prints_and_though_it_kills_a_guard(site):
    site.submit(f"{WAIT}; echo 'srun: error: Node failure on n3'; {ON_N2} && exit 3; exit 1")
    site.begun()
    os.kill(*site.guards_of(site.nodes[2]), signal.SIGKILL)
    site.go()
    site.ends(3, "failed with status 3; no node is at fault")
    assert site.outcomes() == {node: [(3, "job")] for node in ("n1", "n2", "n3")}


def test_a_fault_gives_every_rank_its_grace(site):
    site.submit(
        f"trap 'echo saved on $SLURMD_NODENAME; exit' TERM; {WAIT}", "--kill-on-fault --grace 1m", srun="--export=NONE"
    )
    site.begun()
    site.nodes[2].probe.fail()
    site.ends(75, "the job was ended; n3 is at fault", "saved on n1", "saved on n2", "saved on n3")


def test_a_node_that_does_not_answer_is_a_suspect(site):
    site.submit(WAIT, "--kill-on-fault --silent-after 8s --grace 1s")
    site.begun()
    [guard] = site.guards_of(site.nodes[1])
    os.kill(guard, signal.SIGSTOP)
    site.ends(75, "n2 is a suspect: it does not answer")


def test_a_stall_names_the_rank_and_saves_the_status_of_nccl(site):
    ras = (
        "import socket; port = socket.create_server(('127.0.0.1', 28028)); asker = port.accept()[0];"
        "asker.sendall(asker.recv(99) + b'Rank 1 has launched up to operation 6\\n' * 99); asker.close(); port.accept()"
    )
    task = f'[ $SLURM_PROCID = 0 ] && exec {sys.executable} -c "{ras}"; {ON_N2} && kill -STOP $$; exec sleep 600'
    site.submit(task, "--stall-after 4s --grace 1s")
    site.ends(75, "no progress for 4s; rank 1 on n2 (sh, pid ", "stands out: it is stopped", "n2 is a suspect")
    [saved] = site.cluster.folder.glob(f"nodevet-stall-{site.job}-*.txt")
    assert "n3: rank 2 (sleep" in saved.read_text() and saved.read_text().count("operation 6\n") == 99
    assert "verbose status\n" in saved.read_text()


def test_ranks_that_wait_for_one_with_a_bug_are_no_reason_to_requeue(site):
    site.submit(f"{ON_N2} && exit 3; exec sleep 600", "--stall-after 4s")
    site.ends(1, "1 of its 3 tasks had ended, and the others waited; no node is at fault")


def test_the_last_rank_is_a_suspect_only_if_the_others_timed_out(site):
    site.submit(f"{ON_N2} && exec sleep 600; echo bad config; exit 3", "--stall-after 4s")
    site.ends(1, "2 of its 3 tasks had ended")
    site.cluster.job_becomes(site.job, "COMPLETED")  # or the next job skips a node that is still completing
    timeout = "RuntimeError: Timed out waiting 5000ms for recv operation to complete"
    site.submit(f"{ON_N2} && exec sleep 600; echo {timeout}; exit 1", "--stall-after 4s")
    site.ends(75, "rank 1 on n2", "n2 is a suspect")


def test_one_rank_that_uploads_a_checkpoint_is_no_stall_even_without_its_environment(site):
    """It is too slow to count as the node's traffic, so only its own connection shows it."""
    (site.cluster.folder / "upload.py").write_text(
        "import socket, time\n"
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "out, store = socket.create_connection(server.getsockname()), server.accept()[0]\n"
        "for _ in range(400): out.sendall(bytes(7000)); store.recv(99999); time.sleep(0.02)\n"
        "open('go', 'w')\n"
    )
    site.submit(f"{ON_N2} && exec env -i {sys.executable} upload.py; {WAIT}", "--stall-after 4s")
    site.ends(0)


def test_a_job_with_no_epilog_requeues_itself_off_the_bad_node(site):
    (check := site.cluster.folder / "check").write_text(f"#!/bin/sh\n! {ON_N2}\n")
    check.chmod(0o755)
    site.submit("echo $SLURMD_NODENAME >>began", "--requeue --health-check ./check", "--comment=my note")
    site.cluster.job_becomes(site.job, "COMPLETED")
    assert sorted(site.cluster.lines("began")) == ["n1", "n3", "n4"]
    assert site.cluster.run("squeue", "-h", "-t", "all", "-j", site.job, "-o", "%x|%k") == "n2|my note\n"


def test_a_job_that_its_script_requeues_does_not_run_on_the_suspect_again(site):
    task = f'[ "$SLURM_RESTART_COUNT" ] && echo $SLURMD_NODENAME >>began && exit; {ON_N2} && kill -STOP $$; sleep 600'
    site.submit(task, "--stall-after 4s --grace 1s", after="[ $? != 75 ] || scontrol requeue $SLURM_JOB_ID")
    until(lambda: len(site.cluster.lines("began")) == 3, "the job to run again", 120)
    assert sorted(site.cluster.lines("began")) == ["n1", "n3", "n4"]


def test_a_job_that_needs_the_bad_node_is_not_left_waiting_for_ever(site):
    site.nodes[2].probe.fail()
    site.nodes[2].becomes("unhealthy")
    site.submit(WAIT, "", "-N4")
    site.ends(75)
    assert "avoid" not in site.output + site.cluster.run("scontrol", "show", "job", site.job)


def test_under_salloc_the_login_node_is_not_asked(site):
    guard = *NODEVET, "run", "--endpoint", f"{site.cluster.folder}/%n/agent.sock"
    salloc = "salloc", "-Q", "-N2", "-w", "n[1-2]"  # or the second skips a node that is still completing the first
    done = site.cluster.attempt(*salloc, *guard, "--", "srun", "hostname")
    assert (done.returncode, sorted(done.stdout.split()), done.stderr) == (0, ["n1", "n2"], "")
    done = site.cluster.attempt(*salloc, *guard, "--health-check", "/no/such\udcff", "--", "srun", "hostname")
    assert (done.returncode, done.stdout) == (2, "") and "n[1-2]: --health-check" in done.stderr


def test_a_node_that_is_dead_at_the_start_is_named(cluster_of_four):
    site = start(cluster_of_four, "MessageTimeout=3", hooks=False)
    site.cluster.cut_power(site.nodes[1])
    site.submit(WAIT)
    site.ends(75, "the job was not started: n2: it does not answer")


@pytest.fixture(params=RELEASES)
def cluster_of_four(request):
    with new_cluster(4, request.param) as cluster:
        yield cluster
