"""How many of a task's requeues count against it.

HQ_INSTANCE_ID also rises for a task that was only held or queued on a worker that stopped. A wrapper that rejoins knows
which of its own stops those were. Of other wrappers' stops it knows nothing, so they all count.
"""

from collections import Counter
from collections.abc import Iterable


class RequeueCount:
    """Remembers which jobs had tasks on this wrapper's workers when they stopped, and which of those were running."""

    def __init__(self) -> None:
        self._stops = Counter[str]()  # by job
        self._interrupted = Counter[str]()  # by task, named JOB.TASK

    def note_stop(self, jobs: Iterable[str], running: Iterable[str]) -> None:
        self._stops.update(jobs)
        self._interrupted.update(running)

    def count(self, task: str, requeues: int) -> int:
        interrupted = self._interrupted[task]
        excused = self._stops[job_of(task)] - interrupted
        return min(requeues, max(interrupted, requeues - excused))


def job_of(task: str) -> str:
    return task.partition(".")[0]
