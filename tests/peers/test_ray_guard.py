"""`nodevet.ray.guard` on real Ray."""

import signal
from pathlib import Path

import pytest
from agents import Switch, until
from nvrx_caller import gpu_findings
from peers.ray_cluster import HEAD, JOINS, Ray, send
from peers.test_ray import starts, stop

pytestmark = pytest.mark.timeout(300)
WORK = """
from nodevet.ray import guard

def work(name, failures=0):
    '''Notes its start in the file `name`, waits for `name`.go, and fails the first so many times.'''
    with open(name, "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists(name + ".go"):
        time.sleep(0.05)
    if len(open(name).readlines()) <= failures:
        raise KeyError("its own words")
    return "finished"

plain, task = ray.remote(work), ray.remote(guard(work))

def outcome(result):
    try:
        return ray.get(result, timeout=90)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
0
"""
WHOLE_JOB = """
import os, sys, ray
ray.init(f"{sys.argv[1]}:6379", _node_ip_address=sys.argv[1], runtime_env={"worker_process_setup_hook": sys.argv[2]})

@ray.remote(max_retries=1)
def task(starts, script):
    with open(starts, "a") as file:
        print(os.getpid(), file=file)
    if (count := len(open(starts).readlines())) == 1:
        with open(script, "w") as file:
            file.write(f"echo > {script}; exit 1")  # the check fails once only
        raise RuntimeError("the node did it")
    if count == 2:
        os._exit(1)  # this takes its one retry
    yield "finished"

print("it has", ray.get(next(task.remote(*sys.argv[3:]))))
"""


@pytest.fixture(scope="module")
def cluster():
    with Ray() as ray:
        ray.head()
        ray.do(WORK)
        yield ray


@pytest.fixture
def ray(cluster):
    before = cluster.processes()
    yield cluster
    send(signal.SIGKILL, cluster.processes() - before)
    print(logs := "".join(log.read_text() for log in cluster.folder.glob("worker*.log")))
    assert "Traceback" not in logs


def go(*paths):
    for path in paths:
        Path(f"{path}.go").touch()


def waiting(ray):
    """How many tasks have begun to wait for their worker's removal."""
    logs = ray.folder.glob("ray/session_latest/logs/worker-*.err")
    return sum(log.read_text().count("waiting for the worker to be removed") for log in logs)


def test_a_gpus_fault_moves_its_task_once_the_others_are_done_and_a_bug_stays_a_bug(agent, ray, tmp_path):
    gpus = agent.switch()
    hit, cancelled, bug, slow = (tmp_path / name for name in ("hit", "cancelled", "bug", "slow"))
    gpus.finds(*gpu_findings("pass", "pass"))
    options = "--endpoint", agent.start().socket, "--drain-deadline", "1h"
    supervisor = ray.supervise(1, *options, args=("--num-cpus=3", "--num-gpus=2"))
    for each in hit, cancelled:  # they share the first GPU
        ray.do(f'{each.name} = task.options(num_cpus=0.5, num_gpus=0.5, max_retries=1).remote("{each}", 1)\n0')
        starts(each, 1)
    ray.do(
        f'bug = task.options(num_gpus=1).remote("{bug}", 1)\nslow = plain.options(max_retries=0).remote("{slow}")\n0'
    )
    starts(bug, 1)
    starts(slow, 1)
    gpus.finds(*gpu_findings("fail", "pass"))
    agent.client.run()  # so the drain begins before the task fails
    ray.drains(1)
    before = waiting(ray)
    go(hit, cancelled, bug)
    said = ray.do("outcome(bug)")
    assert said.startswith("RayTaskError(KeyError)")
    assert said.endswith("in work\nKeyError: 'its own words'")
    until(lambda: waiting(ray) == before + 2, "two tasks to wait")
    # Here the wait would last an hour. After a short one, Ray would call the task cancelled even if it was deaf.
    said = ray.do("ray.cancel(cancelled)\noutcome(cancelled)")
    assert said.startswith(("TaskCancelledError", "RayTaskError(TaskCan"))
    assert ray.do("ray.wait([hit, slow], timeout=3)[0]") == []
    go(slow)
    assert ray.do("[outcome(slow), outcome(hit)]") == ["finished", "finished"]
    stop(supervisor)


def test_a_whole_job_is_guarded_and_a_move_is_free_even_if_the_script_fails_only_once(ray, tmp_path):
    health, program = Switch(tmp_path, "health"), tmp_path / "job.py"
    program.write_text(WHOLE_JOB)
    supervisor = ray.supervise(2, "--health-check", health.script, "--every", "1h", args=("--num-cpus=1",))
    until(lambda: 2 in ray.hosts(), "the worker", 90)
    python, files = Path(ray.ray).with_name("python"), (tmp_path / "starts", tmp_path / "health.body")
    job = ray.start("job", python, program, HEAD, "nodevet.ray.guard", *files)
    until(lambda: "waiting for the node" in ray.log("worker2"), "the worker to go", 90)
    stop(supervisor)
    ray.start("worker3", ray.ray, "start", "--block", *ray.args(3, "--num-cpus=1"), env=JOINS)
    assert (job.wait(90), "it has finished" in ray.log("job")) == (0, True), ray.log("job")


def test_no_task_waits_for_a_removal_that_does_not_come(agent, ray, tmp_path):
    shared = agent.switch(shared=True)
    names = "slow", "moved", "capped", "orphan", "call"
    slow, moved, capped, orphan, call = (tmp_path / name for name in names)
    options = "--endpoint", agent.start().socket, "--drain-deadline", "0s"
    supervisor = ray.supervise(4, *options, args=("--num-cpus=4", '--resources={"four": 9}'))
    ray.do(f"""
@ray.remote(resources={{"four": 1}}, num_cpus=0)
class Actor:
    @guard
    async def call(self):
        return work("{call}", 1)
here, actor = {{"resources": {{"four": 1}}}}, Actor.remote()
call = actor.call.remote()
moved = task.options(max_retries=0, **here).remote("{moved}", 1)
capped = ray.remote(guard(max_requeues=0)(work)).options(**here).remote("{capped}", 1)
slow = plain.options(max_retries=0, **here).remote("{slow}")
0""")
    for each in slow, moved, capped, call:
        starts(each, 1)
    shared.fail("the file server hangs")
    before = waiting(ray)
    go(moved, capped, call)
    assert "the file server hangs" in (said := ray.do("outcome(capped)"))
    assert said.endswith("its exception stands")
    until(lambda: waiting(ray) == before + 1, "the task to wait")
    assert ray.do("outcome(call)").endswith("no actor is ended for such a fault")
    assert ray.do("outcome(moved)").startswith("WorkerCrashedError")  # which Ray retries, if it may
    go(slow)
    assert ray.do("outcome(slow)") == "finished"
    stop(supervisor)

    env = JOINS | {"NODEVET_RAY_AGENT": str(agent.socket)}
    ray.start("worker5", ray.ray, "start", "--block", *ray.args(5, "--num-cpus=1", '--resources={"five": 1}'), env=env)
    go(orphan)
    said = ray.do(f'outcome(task.options(resources={{"five": 1}}).remote("{orphan}", 1))')
    assert "KeyError: 'its own words'\nnodevet: the node is at fault: probe: the file server hangs" in said
    assert said.endswith("no `nodevet ray worker` started this worker, so the task can't be moved")
