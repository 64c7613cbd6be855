"""Runs a function on several CPUs at the same moment, each in a process of its own, and prints what they find."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence

# It is given the moment, on the monotonic clock, at which all workers were let go.
Work = Callable[[float], Mapping[str, object]]
_LEAST_OWN_SHARE = 0.9  # of its CPU's time, that a worker gets when it is alone there
_BACKGROUND, _BACKGROUND_SHARE = 0.5, 0.03  # the CPUs that daemons keep busy: at least, and for each worker


def report(worker: int, **facts: object) -> None:
    """Prints one line about a worker. One short write is never mixed with another process's."""
    os.write(1, f"{json.dumps({'worker': worker, **facts})}\n".encode())


def run_pinned(cpus: Sequence[int], prepare: Callable[[int], Work]) -> None:
    """Calls `prepare` with each CPU's number, on that CPU. When all are ready, it runs the work that they returned."""
    # We inherit the agent's protection, but if memory runs out after all, the test should be the one to go.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    ready, go, children = os.pipe(), os.pipe(), {}
    for cpu in cpus:
        try:
            pid = os.fork()
        except OSError as error:
            report(cpu, error=f"its worker could not be started: {error.strerror}")
            continue
        if not pid:
            try:
                _work(cpu, cpus, prepare, ready[1], go)
            finally:
                os._exit(0)
        children[pid] = cpu
    os.close(ready[1])
    os.read(ready[0], 1)  # which returns when each worker has closed its end, or has died
    for end in (ready[0], *go):
        os.close(end)
    while children:
        pid, status = os.wait()
        cpu = children.pop(pid)
        if os.WIFSIGNALED(status):
            report(cpu, error=f"its worker was ended by signal {os.WTERMSIG(status)}")


def _work(cpu: int, cpus: Sequence[int], prepare: Callable[[int], Work], ready: int, go: tuple[int, int]) -> None:
    try:
        os.close(go[1])
        os.sched_setaffinity(0, {cpu})
        work = prepare(cpu)
        os.close(ready)
        os.read(go[0], 1)
        report(cpu, started=True)
        watches = cpu == cpus[0]  # one is enough, and the file is slow to read on a large machine
        busy, own, began = _read_busy_seconds() if watches else 0, time.process_time(), time.monotonic()
        result = work(began)
        elapsed, own = time.monotonic() - began, time.process_time() - own
        others = (_read_busy_seconds() - busy) / elapsed - len(cpus) if watches else 0
        crowded = own < elapsed * _LEAST_OWN_SHARE or others > _BACKGROUND + _BACKGROUND_SHARE * len(cpus)
        report(cpu, done=True, crowded=crowded, **result)
    except Exception as error:
        report(cpu, error=f"its worker failed: {getattr(error, 'strerror', '') or repr(error)}")


def _read_busy_seconds() -> float:
    """The time that all CPUs have spent in programs and in the kernel."""
    try:
        with open("/proc/stat") as file:
            return sum(map(int, file.readline().split()[1:4])) / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError):
        return 0.0


def undisturbed(seconds: Sequence[float], share: float) -> float:
    """The time that a round of work takes when nothing gets in its way. This `share` of the rounds were faster."""
    return sorted(seconds)[int(len(seconds) * share)]
