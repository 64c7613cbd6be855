"""Remembers the work that the gates have let in, which a job count may not show yet."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

SETTLE = 2.0  # seconds that a job gets from the gate's yes until it must show in a count
MAX_CALLERS = 1024
Subjects = Collection[str] | None  # a job's devices; None means all


class _Admission(NamedTuple):
    clock: float
    subjects: Subjects


class AdmittedWork:
    """The latest yes that each process got, and the jobs and workers that say they run. Nothing of it is stored.

    The questions take the subjects of a hold, where none means the whole node.
    """

    def __init__(self) -> None:
        self._admissions: dict[int, _Admission] = {}  # by process id, which is 0 if it is not known
        self._workers: list[Subjects] = []
        self.slurm_jobs: set[str] = set()  # from their Prolog to their Epilog, if there is no `[slurm]` table

    def note(self, pid: int, subjects: Subjects) -> None:
        if earlier := self._admissions.pop(pid, None):  # one process may ask for several jobs
            subjects = None if subjects is None or earlier.subjects is None else {*subjects, *earlier.subjects}
        self._admissions[pid] = _Admission(time.monotonic(), subjects)
        if len(self._admissions) > MAX_CALLERS:
            del self._admissions[next(iter(self._admissions))]

    def settled_at(self, held: Collection[str]) -> float:
        """The monotonic time from which a count shows all the work that was let in."""
        clocks = (each.clock for each in self._admissions.values() if overlaps(each.subjects, held))
        return max(clocks, default=-SETTLE) + SETTLE

    def count_callers(self, held: Collection[str]) -> int:
        """How many of the processes that were let in are still there."""
        return sum(_exists(pid) for pid, each in self._admissions.items() if pid and overlaps(each.subjects, held))

    @contextlib.contextmanager
    def running_worker(self, subjects: Subjects) -> Iterator[None]:
        self._workers.append(subjects)
        try:
            yield
        finally:
            self._workers.remove(subjects)

    def count_workers(self, held: Collection[str]) -> int:
        return sum(overlaps(subjects, held) for subjects in self._workers)


def overlaps(used: Subjects, held: Collection[str]) -> bool:
    return used is None or not held or not set(held).isdisjoint(used)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
