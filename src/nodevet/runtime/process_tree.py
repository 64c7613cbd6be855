"""Ends all that a job has started. It shares our process group, so the group can't be signalled.

Ray's keeper uses this in Ray's own Python, so it needs only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Container
from pathlib import Path

from nodevet.runtime.proc_stat import ProcStat

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes us the parent of orphaned descendants, so that a rank whose parent has ended is still found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants(grace: float, session: int = 0, spare: Container[int] = ()) -> None:
    """SIGTERM, then SIGKILL for what is left after `grace` seconds. What even that can't end is left behind."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 5.0)):
        deadline, told = time.monotonic() + patience, set[int]()
        while (pids := descendants(session, spare)) and (not told or time.monotonic() < deadline):
            for pid in pids - told if number == signal.SIGKILL or not told else ():  # a clean-up may start more
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            told |= pids
            time.sleep(0.05)


def descendants(session: int = 0, spare: Container[int] = ()) -> set[int]:
    """The ids of our descendants, or of another session's members and theirs, but for the trees under `spare`."""
    children: dict[int, list[int]] = {}
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            if pid not in spare and not (stat := read_stat(pid)).has_ended:
                children.setdefault(stat.parent, []).append(pid)
                if stat.session == session if session else stat.parent == os.getpid():
                    found.append(pid)
    for pid in found:
        found += children.pop(pid, ())
    return set(found)


def read_stat(pid: int) -> ProcStat:
    """Raises `OSError` or `ValueError` if the process has gone."""
    return ProcStat(Path(f"/proc/{pid}/stat").read_bytes())
