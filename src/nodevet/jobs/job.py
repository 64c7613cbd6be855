"""A job, as its guard knows it."""

import posix
import time

from nodevet.api.job_gpus import JobGpus, has_device_nodes, parse_list

MAX_REQUEUES = 3
_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "HQ_JOB_ID")
_REQUEUES = ("NODEVET_REQUEUES", "HQ_INSTANCE_ID", "SLURM_RESTART_COUNT")
_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_INTERACTIVE_STEP = b"4294967290"  # the shell that salloc starts on the first node


class Job:
    """Work that a scheduler starts on this node: a job, a task, or a worker."""

    def __init__(
        self, id: str = "", gpus: JobGpus | None = None, requeues: int = 0, max_requeues: int = MAX_REQUEUES
    ) -> None:
        self.id = id
        self.gpus = gpus or JobGpus()
        self.requeues = requeues
        self.max_requeues = max_requeues
        self.begin()

    @classmethod
    def from_environment(cls, gpus: str | None = None, max_requeues: int = MAX_REQUEUES) -> "Job":
        """The job that we are part of. `gpus` is the `--gpus` option."""
        variables = environment()
        id, count = (next((variables[name] for name in names if name in variables), "") for names in (_IDS, _REQUEUES))
        devices = posix.listdir("/dev") if has_device_nodes(variables) else []
        own = JobGpus.from_environment(variables, devices) if gpus is None else JobGpus(parse_list(gpus))
        return cls(id, own, int(count.strip()[:9]) if count.strip().isdecimal() else 0, max_requeues)

    def begin(self) -> None:
        """Notes that it begins now. Call it before asking the gate, so that no fault can slip in between."""
        self.began = time.clock_gettime(time.CLOCK_BOOTTIME)

    @property
    def began_at(self) -> float:
        """When it began, by the wall clock as it is set now. The agent's faults move with that clock too."""
        return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - self.began)

    @property
    def may_requeue(self) -> bool:
        """False once it has been requeued so often that it may be what breaks the nodes."""
        return self.requeues < self.max_requeues


def leads_nodes() -> bool:
    """Whether we run once for a Slurm allocation of several nodes: in its batch script, or under salloc."""
    return _has_other_nodes() and not _is_task()


def spans_nodes(command: list[str]) -> bool:
    """Whether the command starts work on the other nodes of a Slurm allocation."""
    if not _has_other_nodes():
        return False
    if _is_task():  # each of the step's tasks may be such a guard
        return command[0].rpartition("/")[2] == "srun"
    words = " ".join(command).replace(";", " ").split()  # as in `sh -c 'cd x; srun ...'`
    return any(word.rpartition("/")[2] in _LAUNCHERS for word in words)


def _has_other_nodes() -> bool:
    return posix.environ.get(b"SLURM_JOB_NUM_NODES", b"1") != b"1" and bool(posix.environ.get(b"SLURM_JOB_NODELIST"))


def _is_task() -> bool:
    return posix.environ.get(b"SLURM_STEP_ID", _INTERACTIVE_STEP) != _INTERACTIVE_STEP


def environment() -> dict[str, str]:
    """Our environment, without importing `os`."""
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in posix.environ.items()}
