"""Tells from two readings of a job's processes whether it has made progress on this node, and what each rank does.

Use of a CPU or a GPU is no progress: a rank that waits in a collective spins on both.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple, Self

import psutil

from nodevet.host import traffic
from nodevet.host.job_processes import JobProcesses, ProcessReading
from nodevet.jobs.nodes.messages import Activity, Rank, RunMark, StepTask
from nodevet.model import one_line

READ_RATE = 250e3  # bytes a second; monitors read less from /proc, and heartbeats send less
TRAFFIC_RATE = 1e6
UPLOAD_RATE = 20e6  # traffic that counts though only one node has it
HEARTBEAT = 8  # bytes in one write, at most, of a thread that only keeps a connection alive
BUSY, AWAKE = 0.2, 0.01  # of a core
_MONITORS = ("wandb", "gpu_stats", "nvidia-smi", "rocm-smi", "amd-smi", "dcgmi", "vmstat", "iostat", "sadc", "py-spy")
_SHELLS = ("sh", "bash", "dash", "zsh")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_NOTHING = ProcessReading(0, 0, "", {}, "", "", 0.0, 0, 0, 0, 0, 0)


class _Sample(NamedTuple):
    time: float
    processes: dict[int, ProcessReading]
    network: int
    flushed: int


class ActivityMeter:
    """Samples a job's processes. Each sample covers the time since the one before, and the first counts as progress."""

    def __init__(self, processes: JobProcesses) -> None:
        self.processes = processes
        self._last: _Sample | None = None

    @classmethod
    def of_steps(cls, node: str, mark: RunMark) -> Self:
        return cls(JobProcesses(is_marked=lambda environment: mark.is_in(environment, node)))

    @classmethod
    def of_command(cls, pid: int) -> Self:
        return cls(JobProcesses(root=pid))

    def sample(self) -> Activity:
        readings = {each.pid: each for each in self.processes.read()}
        now = _Sample(time.monotonic(), readings, traffic.network_bytes(), traffic.flushed_bytes())
        last, self._last = self._last, now
        if not last:
            return Activity(worked=True, traffic=False, tasks=_tasks(readings))
        seconds = now.time - last.time
        launchers = {each.parent for each in readings.values() if _was_given_rank(each, readings)}
        pairs = [(last.processes.get(pid, _NOTHING), each) for pid, each in readings.items()]
        pairs = [(before, after) for before, after in pairs if not after.name.startswith(_MONITORS)]
        workers = [(before, after) for before, after in pairs if after.pid not in launchers]
        # The node's counters hold other jobs' traffic too, so they count only while this job could be its cause.
        awake = sum(after.cpu_seconds - before.cpu_seconds for before, after in pairs) >= AWAKE * seconds
        blocked = any(after.state == psutil.STATUS_DISK_SLEEP for _, after in pairs)
        network = (now.network - last.network) / seconds if awake or blocked else 0
        worked = (
            any(_has_written(before, after, after.pid in launchers) for before, after in pairs)
            or sum(after.read - before.read for before, after in pairs) >= READ_RATE * seconds
            or sum(max(0, after.exchanged - before.exchanged) for before, after in workers) >= READ_RATE * seconds
            or (blocked and now.flushed - last.flushed >= TRAFFIC_RATE * seconds)  # a checkpoint's fsync
            or network >= UPLOAD_RATE
        )
        ranks = (
            _describe(last.processes.get(each.pid, _NOTHING), each, seconds) for each in _ranks(readings, launchers)
        )
        return Activity(worked, network >= TRAFFIC_RATE, tuple(ranks), _tasks(readings))


def _has_written(before: ProcessReading, after: ProcessReading, is_launcher: bool) -> bool:
    written = after.written - before.written
    if after.written_by_main_thread > before.written_by_main_thread or after.dirtied > before.dirtied:
        return True
    if after.name == "srun":  # a thread of its own writes the job's output
        return written > 0
    # A launcher's other threads serve the rendezvous, which goes on while the ranks hang.
    return not is_launcher and written > HEARTBEAT * (after.write_calls - before.write_calls)


def _rank_of(process: ProcessReading) -> int | None:
    values = (process.environment.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 10), None)


def _was_given_rank(process: ProcessReading, readings: dict[int, ProcessReading]) -> bool:
    """Whether its parent is a launcher such as torchrun, which has set the rank's variables."""
    parent = readings.get(process.parent, process).environment
    return any(process.environment.get(name) != parent.get(name) for name in (*_RANK_VARIABLES, "LOCAL_RANK"))


def _ranks(readings: dict[int, ProcessReading], launchers: set[int]) -> Iterator[ProcessReading]:
    """The main process of each rank: not its shell, its launcher, its `tee` or its data loaders."""
    parents = {each.parent for each in readings.values()}
    passed: set[int] = set()  # those that only wait for their children
    ranks: dict[tuple[int | None, str | None], list[ProcessReading]] = {}
    for each in readings.values():
        if (each.parent in readings and each.parent not in passed) or each.name.startswith(("srun", *_MONITORS)):
            continue
        waits = each.pid in launchers or each.name in _SHELLS or each.waits_in.startswith(("do_wait", "sigsuspend"))
        if waits and each.pid in parents:
            passed.add(each.pid)
        helps_launcher = each.parent in launchers and not _was_given_rank(each, readings)
        if each.state == psutil.STATUS_STOPPED or not (each.pid in passed or helps_launcher):
            ranks.setdefault((_rank_of(each), each.environment.get("SLURM_STEP_ID")), []).append(each)
    for processes in ranks.values():
        yield max(processes, key=lambda each: (each.state == psutil.STATUS_STOPPED, each.cpu_seconds))


def _describe(before: ProcessReading, after: ProcessReading, seconds: float) -> Rank:
    blocked = before.state == after.state == psutil.STATUS_DISK_SLEEP
    stopped = after.state == psutil.STATUS_STOPPED
    if stopped:
        doing = "is stopped"
    elif blocked:
        doing = f"is blocked in the kernel ({after.waits_in or 'place unknown'})"
    elif after.cpu_seconds - before.cpu_seconds >= BUSY * seconds:
        doing = "is busy"
    else:
        doing = f"waits in {after.waits_in}" if after.waits_in and after.waits_in == before.waits_in else ""
    return Rank(_rank_of(after), after.pid, one_line(after.name, 32), doing, stuck=stopped or blocked)


def _tasks(readings: dict[int, ProcessReading]) -> tuple[StepTask, ...]:
    names = "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    found = {tuple(each.environment.get(name, "") for name in names) for each in readings.values()}
    return tuple(StepTask(step, int(n), int(of)) for step, n, of in sorted(found) if n.isdecimal() and of.isdecimal())
