"""Remembers when each job's Prolog called, since Slurm 22.05 doesn't tell the Epilog when the job began."""

MAX_JOBS = 4096


class JobStarts:
    """Times by the clock that only goes forward. They are not stored: after a restart, the scheduler is asked."""

    def __init__(self) -> None:
        self._clocks: dict[str, float] = {}

    def note(self, job: str, clock: float) -> None:
        self._clocks.pop(job, None)
        self._clocks[job] = clock
        if len(self._clocks) > MAX_JOBS:
            del self._clocks[next(iter(self._clocks))]

    def take(self, job: str) -> float | None:
        """When the job began. It is then forgotten, as a requeued job keeps its id."""
        return self._clocks.pop(job, None)
