"""Ends all that a job has started. It shares our process group, so the group can't be signalled."""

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


def end_descendants(grace: float) -> None:
    """SIGTERM, then SIGKILL for what is left after `grace` seconds. What even that can't end is left behind."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 5.0)):
        deadline, told = time.monotonic() + patience, set[int]()
        while (pids := _descendants()) and (not told or time.monotonic() < deadline):
            for pid in pids - told if number == signal.SIGKILL or not told else ():  # a clean-up may start more
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            told |= pids
            time.sleep(0.05)


def _descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent = Path(f"/proc/{entry}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(entry))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found += children.get(pid, ())
    return set(found)
