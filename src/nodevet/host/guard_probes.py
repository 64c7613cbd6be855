"""Finds the processes of `nodevet run`, `nodevet hq guard` and Slurm's steps. It runs in the probe child.

A guard lives as long as its job. So the process table tells the jobs, and the guards need not report them.
"""

import os

from nodevet.host.file_probes import read_bytes
from nodevet.host.process_probes import list_ids
from nodevet.runtime.proc_stat import ProcStat

_FLAGS = ("--kill-on-fault", "--requeue", "--preflight", "--all-nodes", "--one-node")  # of `run`; they take no value
_PYTHON_VALUED = ("-X", "-W")


def find_jobs(proc: str, sockets: list[str], with_slurm: bool) -> tuple[int, list[str]]:
    """The number of guarded jobs outside Slurm, and the ids of Slurm's jobs.

    A guard whose `--endpoint` is another agent's is left out. `sockets` are this agent's.
    """
    parents, guards, steps = {}, set(), {}
    for pid in list_ids(proc):
        try:
            stat = ProcStat(read_bytes(f"{proc}/{pid}/stat"))
            parents[pid] = stat.parent
            if with_slurm and stat.name == b"slurmstepd" and (job := _find_slurm_job(proc, pid)):
                steps[pid] = job
            if not stat.name.startswith((b"nodevet", b"python")):  # reading a stuck task's command line can block
                continue
            words = find_arguments(os.fsdecode(read_bytes(f"{proc}/{pid}/cmdline", 65536)).split("\0")) or []
        except (FileNotFoundError, ProcessLookupError, ValueError):  # it has just ended
            continue
        if words[:2] == ["hq", "guard"] or (words[:1] == ["run"] and not _asks_other(f"{proc}/{pid}", words, sockets)):
            guards.add(pid)
    jobs = guards | steps.keys()  # a guard inside a job is no second job
    return sum(jobs.isdisjoint(_ancestors(pid, parents)) for pid in guards), sorted(set(steps.values()))


def _find_slurm_job(proc: str, pid: int) -> str:
    """The id in a title such as `slurmstepd: [4711.batch]`, unless the step belongs to a container's own Slurm."""
    if _network_of(f"{proc}/{pid}") not in (None, _network_of("/proc/self"), _network_of(f"{proc}/1")):
        return ""
    title = os.fsdecode(read_bytes(f"{proc}/{pid}/cmdline", 256))
    job = title.removeprefix("slurmstepd: [").partition(".")[0]
    return job if job.isdecimal() else ""  # the one that only keeps Slurm's cgroup alive has no such title


def _network_of(process: str) -> str | None:
    try:
        return os.readlink(f"{process}/ns/net")
    except OSError:
        return None


def find_arguments(argv: list[str]) -> list[str] | None:
    """The words after `nodevet`, if that is the program, or Python's script or module."""
    words = iter(argv[1:] if os.path.basename(argv[0]).startswith("python") else argv)
    for word in words:
        if word in _PYTHON_VALUED:
            next(words, None)
        elif word == "-mnodevet" or not word.startswith("-"):
            return list(words) if os.path.basename(word).removeprefix("-m") == "nodevet" else None
    return None


def _asks_other(process: str, arguments: list[str], sockets: list[str]) -> bool:
    """Whether the guard surely asks another agent. In a container, it may know our socket by another path."""
    words, path = iter(arguments[1:]), ""
    for word in words:
        if word == "--" or not word.startswith("--"):
            break
        name, equals, value = word.partition("=")
        if not equals and name not in _FLAGS:
            value = next(words, "")
        if name == "--endpoint":
            path = value.removeprefix("unix://")
    if not (path and sockets):
        return False
    theirs = f"{process}/root{path}" if path.startswith("/") else f"{process}/cwd/{path}"
    try:
        return not any(os.path.samefile(theirs, ours) for ours in sockets)
    except OSError:
        return False


def _ancestors(pid: int, parents: dict[int, int]) -> set[int]:
    found: set[int] = set()
    while (pid := parents.get(pid, 0)) and pid not in found:
        found.add(pid)
    return found
