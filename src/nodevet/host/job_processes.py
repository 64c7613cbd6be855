"""Finds and reads the processes of a guarded job on this node, with the rights of the job's user."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from nodevet.host import tcp_counters

_GONE = psutil.Error, OSError, ValueError


class FoundProcess(NamedTuple):
    process: psutil.Process
    environment: dict[str, str]


class ProcessReading(NamedTuple):
    """One process at one moment. Its counts of bytes include the children that it has reaped."""

    pid: int
    parent: int
    name: str
    environment: dict[str, str]
    state: str  # as psutil names it
    waits_in: str  # the kernel function in which its main thread sleeps, if that is known
    cpu_seconds: float
    read: int
    written: int
    write_calls: int
    written_by_main_thread: int
    dirtied: int  # bytes of files, also through a mapping
    exchanged: int = 0  # bytes, on the TCP connections that it has now


class JobProcesses:
    """The processes whose environment `is_marked`, or else `root`; with all their descendants."""

    def __init__(self, *, is_marked: Callable[[dict[str, str]], bool] | None = None, root: int = 0) -> None:
        self._is_marked = is_marked
        self._root = root

    def find(self, *, with_unmarked: bool = False) -> list[FoundProcess]:
        """Parents come first. A process that has lost its environment, as by setting its title, has its parent's.

        `with_unmarked` adds the job's tasks that have lost theirs, and so may be another command's.
        """
        children: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(*_GONE):
                process = psutil.Process(pid)
                children.setdefault(process.ppid(), []).append(process)
        everybody = [process for each in children.values() for process in each]
        marked = {process.pid for process in everybody if self._is_top(process)}
        if with_unmarked and self._is_marked:
            tasks = (task for each in everybody if _is_step_daemon(each) for task in children.get(each.pid, ()))
            marked |= {task.pid for task in tasks if "SLURM_STEP_ID" not in _environment(task)}
        found = [
            FoundProcess(process, _environment(process))
            for parent, processes in children.items()
            for process in processes
            if process.pid in marked and parent not in marked
        ]
        seen = {each.process.pid for each in found}
        for parent in found:
            for child in children.get(parent.process.pid, ()):
                if child.pid not in seen:
                    found.append(FoundProcess(child, parent.environment | _environment(child)))
        return found

    def read(self) -> Iterator[ProcessReading]:
        connections = tcp_counters.bytes_by_inode()
        for process, environment in self.find(with_unmarked=True):
            with contextlib.suppress(*_GONE), process.oneshot():
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield _read(process, environment, connections)

    def send_signal(self, number: int) -> None:
        for process, _ in self.find():
            with contextlib.suppress(*_GONE):
                process.send_signal(number)
                process.resume()  # a stopped rank could not act on it

    def _is_top(self, process: psutil.Process) -> bool:
        return self._is_marked(_environment(process)) if self._is_marked else process.pid == self._root


def _is_step_daemon(process: psutil.Process) -> bool:
    """Whether it runs one of this job's steps. Its title says so, as in `slurmstepd: [4711.1]`."""
    with contextlib.suppress(*_GONE):
        title = " ".join(process.cmdline()) if process.name() == "slurmstepd" else ""
        step = re.match(r"slurmstepd: \[(\d+)\.\d+\b", title)
        return step is not None and step[1] == os.environ.get("SLURM_JOB_ID")
    return False


def _environment(process: psutil.Process) -> dict[str, str]:
    with contextlib.suppress(*_GONE):
        if process.uids().real == os.getuid():
            return process.environ()
    return {}


def _read(process: psutil.Process, environment: dict[str, str], connections: dict[int, int]) -> ProcessReading:
    folder, io, cpu = Path(f"/proc/{process.pid}"), process.io_counters(), process.cpu_times()
    main_thread = (folder / f"task/{process.pid}/io").read_text().partition("wchar:")[2].split()[0]
    waits_in = ""
    with contextlib.suppress(OSError):  # not every kernel has the file
        waits_in = (folder / "wchan").read_text().strip().removeprefix("0")
    return ProcessReading(
        pid=process.pid,
        parent=process.ppid(),
        name=process.name(),
        environment=environment,
        state=process.status(),
        waits_in=waits_in,
        cpu_seconds=cpu.user + cpu.system,
        read=max(io.read_chars, io.read_bytes),
        written=io.write_chars,
        write_calls=io.write_count,
        written_by_main_thread=int(main_thread) if process.num_threads() > 1 else io.write_chars,
        dirtied=io.write_bytes,
        exchanged=sum(connections.get(inode, 0) for inode in tcp_counters.socket_inodes(process.pid)),
    )
