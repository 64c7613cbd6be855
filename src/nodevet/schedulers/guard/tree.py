"""Ends all that a job has started. It shares our process group, so the group can't be signalled.

Ray's keeper loads this by path, so it imports nothing of ours.
"""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """So that a rank whose parent has ended is still found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants(grace: float, session: int = 0) -> None:
    """SIGTERM, then SIGKILL for what is left after `grace` seconds. What even that can't end is left behind."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 5.0)):
        deadline, told = time.monotonic() + patience, set[int]()
        while (pids := descendants(session)) and (not told or time.monotonic() < deadline):
            for pid in pids - told if number == signal.SIGKILL or not told else ():  # a clean-up may start more
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            told |= pids
            time.sleep(0.05)


def descendants(session: int = 0) -> set[int]:
    """Ours; or the members of another session, with theirs."""
    children: dict[int, list[int]] = {}
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            state, parent, _, its = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                children.setdefault(int(parent), []).append(pid)
                found += [pid] if (int(its) == session if session else int(parent) == os.getpid()) else []
    for pid in found:
        found += children.pop(pid, ())
    return set(found)
