"""HyperQueue's real server and workers. With max-fails 0 and a crash limit of 1, one failure or crash ends the job."""

import contextlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from agents import NODEVET, until
from guards import Commands, own_process_table
from peers.programs import program
from peers.sandbox import OWN_PROCESSES

# Each worker's node is a folder, and is bad while that holds the file `bad`.
HEALTH = "sh -c 'test ! -e $NODE/bad'"
WORK = "test ! -e $NODE/bad && echo $HQ_TASK_ID >> done"
BREAK = "touch $NODE/bad"
GUARD = (*NODEVET, "hq", "guard", "--")


class Cluster:
    def __init__(self, sandbox, folder, hq, *server_options):
        self.folder, self._sandbox, self._hq = folder, sandbox, hq
        self._server = ("--server-dir", folder / "server")
        (folder / "server").mkdir()
        (folder / "done").touch()
        command = (*OWN_PROCESSES, hq, "server", "start", *self._server, *server_options)
        self.server = sandbox.start(*command, stdout=subprocess.PIPE)
        assert self.server.stdout.readline()
        self._workers = {}

    def worker(self, name, *options, bad=False, access="server"):
        """In the form that autoalloc's --worker-wrap-cmd gives. All share a host and a home folder."""
        node = self.folder / name
        node.mkdir()
        if bad:
            (node / "bad").touch()
        wrapper = (*NODEVET, "hq", "worker", "--endpoint", node / "no-agent", "--health-check", HEALTH, *options)
        server = ("--server-dir", self.folder / access)
        start = (self._hq, "worker", "start", "--idle-timeout", "5m", "--manager", "none", *server, "--cpus", 2)
        with (node / "log").open("w") as log:
            env = {"NODE": str(node), "HOME": str(self.folder)}
            self._workers[name] = self._sandbox.start(*wrapper, *start, env=env, stderr=log)
        if not bad:
            until(lambda: "has joined" in self.log(name), f"{name} to join")
        return self._workers[name]

    def split_access(self):
        """Makes the folders `worker` and `client`, with the files that `hq server generate-access` would write."""
        whole = json.loads((self.folder / "server/hq-current/access.json").read_text())
        for part in ("worker", "client"):
            (self.folder / part).mkdir()
            (self.folder / part / "access.json").write_text(json.dumps({key: whole[key] for key in ("version", part)}))

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def close(self):
        for worker in self._workers.values():
            worker.terminate()
        for worker in self._workers.values():
            worker.wait(40)

    def submit(self, script, tasks=50, guard=GUARD, crash_limit=1):
        limits = ("--array", f"0-{tasks - 1}", "--max-fails", 0, "--crash-limit", crash_limit)
        self._run("job", "submit", *limits, "--", *guard, "sh", "-c", script)

    def outcome(self, crashes=0):
        """How many tasks finished, and how many failed."""

        def over():
            job = json.loads(self._run("job", "list", "--all"))[0]
            assert job.get("crashes", 0) <= crashes
            stats = job["task_stats"]
            return (stats["failed"] or stats["finished"] == job["task_count"]) and (stats["finished"], stats["failed"])

        return until(over, "the job to end", 120)

    def completes(self):
        assert self.outcome() == (50, 0)
        assert set((self.folder / "done").read_text().split()) == {str(task) for task in range(50)}
        assert not any(word in self.log(name) for name in self._workers for word in ("crash", "Traceback"))

    def _run(self, *args):
        inside = ("env", "-C", self.folder)  # entering the sandbox moves to /
        return self._sandbox.output(*inside, self._hq, *self._server, "--output-mode", "json", *args)


@pytest.fixture
def start(sandbox, tmp_path):
    hq = tmp_path / "hq"
    standin = Path(__file__).with_name("hq_standin.py")
    hq.write_text(f'#!/bin/sh\nexec {program("hyperqueue/bin/python")} -I {standin} "$@"\n')
    hq.chmod(0o755)
    with contextlib.ExitStack() as stack:
        yield lambda delay=0: stack.enter_context(contextlib.closing(Cluster(sandbox, tmp_path, hq, "--delay", delay)))


def on_sick(script):
    """The other worker leaves some tasks for it."""
    return f"if [ $NODE = $PWD/sick ]; then {script}; else until [ -e sick/bad ]; do sleep 0.05; done; fi; {WORK}"


def goes_bad(cluster, when):
    good = cluster.worker("good")
    sick = cluster.worker("sick", "--cache", "0s" if when == "before a task" else "1h", bad=when == "before the start")
    if when == "before a task":
        (cluster.folder / "sick/bad").touch()
    cluster.submit(on_sick(BREAK))
    cluster.completes()
    assert (sick.wait(30), good.poll()) == (75, None)
    assert ("will be requeued" in cluster.log("sick")) == (when == "during a task")


@pytest.mark.parametrize("delay", [0, 0.3])
@pytest.mark.parametrize("when", ["before the start", "before a task", "during a task"])
def test_no_task_pays_for_a_bad_node(start, when, delay):
    goes_bad(start(delay), when)


@pytest.mark.may_skip(True)
@pytest.mark.skipif(not shutil.which("hq"), reason="no hq is on the PATH; it comes only as a release archive")
def test_with_the_real_command_line(sandbox, tmp_path):
    with contextlib.closing(Cluster(sandbox, tmp_path, shutil.which("hq"), "--host", "localhost")) as cluster:
        goes_bad(cluster, "during a task")


def test_without_the_guard_the_job_fails(start):
    cluster = start()
    cluster.worker("good"), cluster.worker("sick")
    cluster.submit(on_sick(BREAK), guard=())
    assert cluster.outcome()[1]


def test_over_the_delayed_link_a_guard_that_did_not_wait_would_fail_the_job(start):
    cluster = start(0.3)
    cluster.worker("sick")
    cluster.submit("touch server/held; ./hq --server-dir server worker stop 1; exit 1", tasks=1, guard=())
    assert cluster.outcome() == (0, 1)
    (cluster.folder / "server/held").unlink()


def test_a_hold_interrupts_no_task_and_the_worker_comes_back(start, agent, tmp_path):
    burn, cluster = agent.switch("burn", groups=["deep"]), start()
    burn.does(f"grep -qx 0 {tmp_path}/done")
    own_process_table(agent)
    options = "--endpoint", agent.start().socket, "--rejoin", "--grace=0.1s", "--every=0.2s", "--recover-after=1"
    cluster.worker("held", *options)
    show = f"ln -s /proc/$PPID {agent.machine.path('/proc')}/"  # the guard, to the agent
    cluster.submit(f"[ $HQ_TASK_ID = 0 ] && {show} && touch began; until [ -e go ]; do sleep 0.05; done; {WORK}", 6)
    until((tmp_path / "began").exists, "the first task")
    with Commands(tmp_path) as commands:
        test = commands.start("test", "--endpoint", agent.socket)
        test.says("1 job still runs")
        (tmp_path / "go").touch()
        assert test.status() == 0
    assert cluster.outcome() == (6, 0) and sorted((tmp_path / "done").read_text().split()) == [*"012345"]


def test_a_real_bug_fails_once_and_stops_nothing(start):
    cluster = start()
    worker = cluster.worker("good")
    cluster.submit("echo ran >> done; exit 1", tasks=1)
    assert (cluster.outcome(), (cluster.folder / "done").read_text(), worker.poll()) == ((0, 1), "ran\n", None)


@pytest.mark.parametrize("then", ["exit 1", "exec sleep 600"])
def test_a_task_that_breaks_every_node_is_given_up(start, then):
    cluster = start()
    workers = [cluster.worker(name, "--max-requeues=1", "--every=0.3s", "--grace=1s") for name in "abc"]
    cluster.submit(f"{BREAK}; {then}", tasks=1)
    assert cluster.outcome() == (0, 1)
    until(lambda: [worker.poll() for worker in workers].count(75) == 2, "two workers to end")
    assert len(list(cluster.folder.glob("*/bad"))) == 2


def test_a_worker_rejoins_and_tasks_that_only_waited_keep_their_chances(start):
    cluster = start()
    cluster.worker("sick", "--rejoin", "--every=0.2s", "--recover-after=1", "--max-requeues=1")
    cluster.submit(f"if [ $HQ_TASK_ID = 10 -o $HQ_TASK_ID = 25 ] && mkdir broke$HQ_TASK_ID; then {BREAK}; fi; {WORK}")
    for times in (1, 2):
        until(lambda times=times: cluster.log("sick").count("waiting for the node") == times, "the worker to leave")
        (cluster.folder / "sick/bad").unlink()
    cluster.completes()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_wrapper_costs_no_crash(start, how):
    cluster = start()
    _, sick = cluster.worker("good"), cluster.worker("sick")
    cluster.submit(on_sick("touch began; sleep 600"))
    until((cluster.folder / "began").exists, "a task to start")
    sick.send_signal(how)
    (cluster.folder / "sick/bad").touch()
    cluster.completes()


def test_with_a_worker_only_access_file_it_leaves_by_a_signal_and_the_tasks_survive(start):
    cluster = start(0.3)
    cluster.split_access()
    _, sick = cluster.worker("good"), cluster.worker("sick", "--stop-timeout=1h", access="worker")
    until(lambda: "is for workers only; without a client's access" in cluster.log("sick"), "the warning")
    cluster.submit(on_sick(BREAK), crash_limit=2)
    assert (sick.wait(30), cluster.outcome(crashes=2)) == (75, (50, 0))  # one for each of its CPUs
    assert "hq worker stop" not in cluster.log("sick")


def test_with_a_clients_access_beside_it_no_crash_is_counted(start):
    cluster = start(0.3)
    cluster.split_access()
    cluster.worker("good")
    sick = cluster.worker("sick", "--client-dir", cluster.folder / "client", access="worker")
    cluster.submit(on_sick(BREAK))
    cluster.completes()
    assert sick.wait(30) == 75
