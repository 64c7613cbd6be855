"""Probes of the processes' states. They run in the probe child.

They read `stat`, which unlike `cmdline` doesn't wait for a process's memory.
"""

import os

from nodevet.host.file_probes import read_bytes, read_text
from nodevet.runtime.proc_stat import ProcStat


def list_ids(folder: str) -> list[int]:
    """The ids of the processes in `/proc`, or of the threads in a process's `task` folder."""
    return [int(entry) for entry in os.listdir(folder) if entry.isdigit()]


def states(proc: str, pids: list[int] | None) -> list[tuple[int, str, str]]:
    """The id, name and state of each of `pids`, or of every process."""
    stats = ((pid, read_stat(f"{proc}/{pid}")) for pid in (list_ids(proc) if pids is None else pids))
    return [(pid, stat.name.decode(errors="replace"), stat.state.decode()) for pid, stat in stats if stat]


def blocked(proc: str, threads: bool) -> tuple[int, list[tuple[int, str, int, str, str]]]:
    """The number of processes, and the id, name, start time, `status` and `wchan` of users' tasks in D state."""
    pids, rows = list_ids(proc), []
    for pid in pids:
        leader = read_stat(f"{proc}/{pid}")
        if not leader or leader.is_kernel_thread:
            continue
        tasks: dict[int, ProcStat | None] = {pid: leader}
        # A killed process whose threads can't end shows as a zombie.
        if threads or (leader.state == b"Z" and not leader.has_ended):
            try:
                tasks |= {
                    tid: read_stat(f"{proc}/{pid}/task/{tid}") for tid in list_ids(f"{proc}/{pid}/task") if tid != pid
                }
            except OSError:
                continue
        for tid, task in tasks.items():
            if task and task.state == b"D":
                folder = f"{proc}/{pid}" if tid == pid else f"{proc}/{pid}/task/{tid}"
                status, wchan = read_text(f"{folder}/status") or "", read_text(f"{folder}/wchan") or ""
                rows.append((tid, task.name.decode(errors="replace"), task.start_ticks, status, wchan))
    return len(pids), rows


def read_stat(folder: str) -> ProcStat | None:
    try:
        return ProcStat(read_bytes(f"{folder}/stat"))
    except (FileNotFoundError, ProcessLookupError, PermissionError, ValueError):  # it has just ended, or is hidden
        return None
