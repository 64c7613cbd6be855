"""`nodevet ray worker` on real Ray."""

import contextlib
import os
import shutil
import signal
import uuid

import pytest
from agents import Switch, until
from gpu.standin import StandIn
from guards import Commands, own_process_table
from peers.ray_cluster import HEARS_LATE, Ray, family, is_alive, read, send

pytestmark = pytest.mark.timeout(300)
QUICK = "--every", "0.2s", "--recover-after", "1"
WORK = """
def note(path):
    with open(path, "a") as file:
        print(os.getpid(), file=file)

@ray.remote
def task(starts, finish):
    note(starts)
    while not os.path.exists(finish):
        time.sleep(0.05)
    return "finished"

@ray.remote(num_cpus=1)
class Actor:
    def __init__(self, starts):
        note(starts)
    def ping(self):
        return "alive"
0
"""


@pytest.fixture(scope="module")
def cluster():
    with Ray() as ray:
        ray.head(driver_env=HEARS_LATE)
        ray.do(WORK)
        yield ray


@pytest.fixture
def ray(cluster):
    before = cluster.processes()
    yield cluster
    until(lambda: cluster.processes() <= before, "every process of the worker to be gone", 60)


def starts(path, count):
    until(lambda: path.exists() and len(path.read_text().split()) == count, f"start {count} in {path.name}", 90)


def stop(supervisor):
    os.kill(supervisor.inner, signal.SIGTERM)
    assert supervisor.wait(60) == 0


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def keeper_of(supervisor):
    """The keeper, as soon as it has started Ray. It has yet to find the raylet."""

    def find():
        keepers = [pid for pid in family(supervisor.inner) if b"keeper.py" in read(f"/proc/{pid}/cmdline")]
        return len(keepers) == 1 and len(family(keepers[0])) > 1 and keepers[0]

    return until(find, "the keeper", 60)


def test_one_retry_outlives_three_faults_a_stop_and_a_killed_supervisor(ray, tmp_path):
    script, task, actor, finish = Switch(tmp_path, "health"), tmp_path / "task", tmp_path / "actor", tmp_path / "finish"
    options = "--health-check", script.script, "--drain-deadline", "0.5s", *QUICK
    script.fail()
    supervisor = ray.supervise(1, *options)
    until(lambda: script.runs > 3, "some checks")
    assert "starting a worker" not in ray.log("worker1")
    script.mend()
    ray.do(f"""
result = task.options(max_retries=1).remote("{task}", "{finish}")
actor = Actor.options(max_restarts=1, max_task_retries=-1).remote("{actor}")
0""")
    for count in (1, 2, 3):
        starts(task, count)
        starts(actor, count)
        script.fail(f"fault {count}")
        until(lambda: not ray.nodes(), "the worker to go", 60)
        script.mend()
    assert sorted(node["DeathReasonMessage"][-7:] for node in ray.nodes(alive=False)) == [
        "fault 1",
        "fault 2",
        "fault 3",
    ]
    for count, end in ((4, stop), (5, lambda supervisor: os.kill(supervisor.inner, signal.SIGKILL))):
        starts(task, count)
        starts(actor, count)
        end(supervisor)
        until(lambda: not ray.nodes(), "the worker to go", 60)
        supervisor = ray.supervise(1, *options)
    finish.touch()
    assert ray.do("ray.get([result, actor.ping.remote()], timeout=90)") == ["finished", "alive"]
    ray.do("ray.kill(actor)")
    stop(supervisor)


def test_a_task_with_no_retries_finishes_within_the_deadline(ray, tmp_path):
    script, task, finish = Switch(tmp_path, "health"), tmp_path / "task", tmp_path / "finish"
    supervisor = ray.supervise(2, "--health-check", script.script, "--no-rejoin", *QUICK)
    ray.do(f'result = task.options(max_retries=0).remote("{task}", "{finish}")\n0')
    starts(task, 1)
    script.fail()
    ray.drains(2)
    finish.touch()
    assert ray.do("ray.get(result, timeout=60)") == "finished"
    assert supervisor.wait(40) == 75  # at once, and not at the deadline


def test_a_child_of_the_raylet_that_still_has_its_name_is_not_taken_for_it(ray, tmp_path):
    script, task, finish = Switch(tmp_path, "health"), tmp_path / "task", tmp_path / "finish"
    namesake = shutil.copy("/bin/sh", tmp_path / "raylet")
    supervisor = ray.supervise(7, "--health-check", script.script, "--no-rejoin", *QUICK)
    with stopped(keeper_of(supervisor)):
        # A real child has the raylet's name and arguments for a few milliseconds. These keep them.
        ray.do(f"""
@ray.remote
def imitate():
    import subprocess
    args = open(f"/proc/{{os.getppid()}}/cmdline").read().split("\\0")[1:]
    for _ in range(40):
        subprocess.Popen(["{namesake}", "-c", "kill -STOP $$", *args])
result = task.options(max_retries=0).remote("{task}", "{finish}")
ray.get(imitate.remote(), timeout=90)""")
        starts(task, 1)
    until(lambda: "the worker has joined" in ray.log("worker7"), "the keeper to find a raylet", 60)
    namesakes = [pid for pid in family(supervisor.inner) if read(f"/proc/{pid}/cmdline").startswith(bytes(namesake))]
    assert len(namesakes) == 40
    send(signal.SIGKILL, namesakes)
    script.fail()
    ray.drains(7)
    finish.touch()
    assert ray.do("ray.get(result, timeout=60)") == "finished"
    assert supervisor.wait(40) == 75


@pytest.mark.parametrize(("host", "seen_to_join", "deadline"), [(8, True, "0s"), (9, False, "5s")])
def test_a_slow_head_still_takes_the_drain_before_the_worker_goes(ray, tmp_path, host, seen_to_join, deadline):
    script, task = Switch(tmp_path, "health"), tmp_path / "task"
    options = "--health-check", script.script, "--drain-deadline", deadline, "--no-rejoin", *QUICK
    supervisor = ray.supervise(host, *options)

    def says(words):
        until(lambda: words in ray.log(f"worker{host}"), words, 90)

    with contextlib.ExitStack() as slow_head:
        with contextlib.nullcontext() if seen_to_join else stopped(keeper_of(supervisor)):
            ray.do(f'result = task.options(max_retries=0).remote("{task}", "/never")\n0')
            starts(task, 1)
            if seen_to_join:
                says("the worker has joined")
            slow_head.enter_context(stopped(ray.gcs()))
            script.fail(f"fault {host}")
            says("draining the worker")
        says("Ray's head did not take the drain")
        assert ray.do("ray.wait([result], timeout=1)[0]") == []
    assert supervisor.wait(60) == 75
    [ours] = [node for node in ray.nodes(alive=False) if node["NodeManagerAddress"] == f"127.0.0.{10 + host}"]
    assert ours["DeathReasonMessage"].endswith(f"fault {host}")  # Ray keeps our reason only for a preemption


def test_it_joins_with_labels_and_rejoins_with_the_good_gpus(agent, ray, machine, tmp_path):
    cluster, nvml = uuid.uuid4(), StandIn(tmp_path / "nvml")
    nvml.set_all(cluster=cluster.bytes, clique=4)
    agent.options["root"], agent.env = machine.root, nvml.env
    agent.check("gpu", "gpu")
    agent.start()
    supervisor = ray.supervise(3, "--endpoint", agent.socket, args=("--num-cpus=1", "--num-gpus=8", "--labels=rack=r1"))

    def has(count):
        return until(lambda: [n for n in ray.nodes() if n["Resources"]["GPU"] == count], f"{count} GPUs", 90)[0]

    assert {"rack": "r1", "nvidia.com/gpu.clique": f"{cluster}.4"}.items() <= has(8)["Labels"].items()
    nvml.xid(3, 95)
    has(7)
    seen = ray.do("ray.get(ray.remote(num_gpus=7)(lambda: os.environ['CUDA_VISIBLE_DEVICES']).remote(), timeout=60)")
    assert set(seen.split(",")) == {gpu["uuid"] for gpu in nvml.gpus} - {nvml.gpus[3]["uuid"]}
    agent.stop()
    until(lambda: "its last verdict stands" in ray.log("worker3"), "the supervisor to miss the agent")
    agent.start()
    assert ray.log("worker3").count("starting a worker") == 2
    agent.client.clear(all=True)
    has(8)
    stop(supervisor)


def test_a_fault_while_the_raylet_starts_keeps_it_out(agent, ray):
    shared = agent.switch(shared=True)
    agent.start()
    supervisor = ray.supervise(5, "--endpoint", agent.socket, "--no-rejoin")
    until(lambda: any(read(f"/proc/{pid}/comm") == b"raylet\n" for pid in family(supervisor.inner)), "the raylet", 60)
    shared.fail()
    agent.client.run()
    assert supervisor.wait(60) == 75


def test_a_shared_fault_ends_no_task_and_a_frozen_worker_is_killed_at_last(agent, ray, tmp_path):
    shared, task = agent.switch(shared=True), tmp_path / "task"
    agent.start()
    supervisor = ray.supervise(4, "--endpoint", agent.socket, "--drain-deadline", "0s", "--no-rejoin")
    ray.do(f'result = task.options(max_retries=0).remote("{task}", "/never")\n0')
    starts(task, 1)
    shared.fail()
    agent.client.run()
    ray.drains(4)
    assert ray.do("ray.wait([result], timeout=2)[0]") == []
    send(signal.SIGSTOP, frozen := family(supervisor.inner)[1:])
    agent.client.report("smoke")
    assert supervisor.wait(60) == 75
    assert not any(map(is_alive, frozen))


def test_a_hold_ends_no_task_and_the_worker_comes_back(agent, ray, tmp_path):
    burn, task, finish = agent.switch("burn", groups=["deep"]), tmp_path / "task", tmp_path / "finish"
    burn.does(f"[ $(wc -l < {task}) = 1 -a -e {finish} ]")
    own_process_table(agent)
    agent.start()
    supervisor = ray.supervise(6, "--endpoint", agent.socket, "--drain-deadline", "0s", args=("--num-cpus=1",))
    ray.do(f'results = [task.options(max_retries=0).remote("{task}", "{finish}")]\n0')
    starts(task, 1)
    with Commands(tmp_path) as commands:
        test = commands.start("test", "--endpoint", agent.socket)
        test.says("1 job still runs (counting Ray workers)")
        ray.drains(6)
        # Of another size, or Ray would pass it to the process that it has leased already, which the test waits for.
        ray.do(f'results.append(task.options(max_retries=0, num_cpus=0.5).remote("{task}", "{finish}"))\n0')
        finish.touch()
        assert (test.status(), burn.runs) == (0, 1)
    assert ray.do("ray.get(results, timeout=90)") == ["finished"] * 2
    stop(supervisor)
