"""What a job's environment says about it."""

import posix

_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "HQ_JOB_ID")
_ATTEMPTS = ("NODEVET_REQUEUES", "HQ_INSTANCE_ID", "SLURM_RESTART_COUNT")


def variable(*names: str) -> str | None:
    """The first of these that the environment has."""
    values = (posix.environ.get(name.encode()) for name in names)
    return next((value.decode(errors="replace") for value in values if value is not None), None)


def job_id() -> str:
    return variable(*_JOB_IDS) or ""


def requeues() -> int:
    """How often the scheduler has started this job before."""
    count = (variable(*_ATTEMPTS) or "").strip()
    return int(count[:9]) if count.isdecimal() else 0


def gpu_words(given: str | None = None) -> list[str]:
    """Which GPUs are the job's; none of these words means all.

    A cgroup renumbers CUDA_VISIBLE_DEVICES, so Slurm's own numbers go too, for an agent that sees the whole node.
    """
    if given is not None:
        return [f"gpus={given}"]
    visible, global_ids = variable("CUDA_VISIBLE_DEVICES"), variable("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
    words = [] if visible is None else [f"gpus={'' if visible in ('-1', 'NoDevFiles') else visible}"]
    return [*words, f"node_gpus={global_ids}"] if global_ids else words
