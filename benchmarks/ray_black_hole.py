"""On real Ray, three workers of one CPU, of which one fails every task: plain Ray against `nodevet ray worker`.

Each of 150 tasks takes 0.2 s, or fails at once on the bad node, and has Ray's default retries. The health script sees
what the tasks see, and runs each second. In a second round the node goes bad only when the tasks are under way. There
`nodevet.ray.guard` is tried too: as a decorator, and for the whole job.
"""

import os
import sys
import time

from harness import CHECKOUT, Figure

TASKS = 150
DECORATOR, WHOLE_JOB = "with @guard", "with guard_job"
WORK = """
@ray.remote
{decorator}
def task():
    if os.path.exists(os.environ["BROKEN"]):
        raise RuntimeError("CUDA error: unspecified launch failure")
    time.sleep(0.2)

def lost(results):
    ray.wait(results, num_returns=len(results))
    count = 0
    for result in results:
        try:
            ray.get(result)
        except ray.exceptions.RayError:
            count += 1
    return count
0"""


def trial(installation, supervised, from_the_start, guard):
    from agents import until
    from peers.ray_cluster import JOINS, Ray

    with Ray() as ray:
        (script := ray.folder / "health").write_text('#!/bin/sh\n! test -e "$1"\n')
        script.chmod(0o755)
        if from_the_start:
            (ray.folder / "broken3").touch()
        ray.head(runtime_env={"worker_process_setup_hook": "nodevet.ray.guard_job"} if guard == WHOLE_JOB else None)
        for n in (1, 2, 3):
            env, cpus = JOINS | {"BROKEN": str(broken := ray.folder / f"broken{n}")}, "--num-cpus=1"
            if supervised:
                options = "--health-check", f"{script} {broken}", "--every", "1s"
                ray.supervise(n, *options, args=[cpus], env=env, nodevet=[installation.nodevet])
            else:
                ray.start(f"worker{n}", ray.ray, "start", "--block", *ray.args(n, cpus), env=env)
            if not (supervised and from_the_start and n == 3):  # in turn: on one host they would pick one socket
                until(lambda n=n: n in ray.hosts(), f"worker {n}", 90)
        time.sleep(5)  # a worker that should not join has had time to
        ray.do("import nodevet.ray\n0")
        ray.do(WORK.format(decorator="@nodevet.ray.guard" if guard == DECORATOR else ""))
        began = time.monotonic()
        ray.do(f"results = [task.remote() for _ in range({TASKS})]\n0")
        if not from_the_start:
            time.sleep(3)
            broken.touch()
        return ray.do("lost(results)"), time.monotonic() - began


def measure(installation):
    if os.geteuid() or not (CHECKOUT / ".peers/ray.done").exists():
        print("  not measured: it needs root, and the Ray that tests/peers/install installs")
        return
    sys.path.append(str(CHECKOUT / "tests"))
    for when, from_the_start in (("bad from the start", True), ("bad after 3 s", False)):
        guards = () if from_the_start else (DECORATOR, WHOLE_JOB)
        for supervised, guard in (False, ""), (True, ""), *((True, guard) for guard in guards):
            lost, seconds = trial(installation, supervised, from_the_start, guard)
            who = f"nodevet {guard}".strip() if supervised else "plain Ray"
            target = 0 if guard or (supervised and from_the_start) else None
            yield Figure(f"{when}, {who}: lost", lost, "tasks", at_most=target)
            yield Figure("  time to finish", seconds, "s")
