"""Tells whether this process has the whole node, or only what a scheduler or a container gave it."""

import os

from nodevet.host.view import Host

JOB_MARKS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_MARKS = (*JOB_MARKS, "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/host/container-manager", "/.singularity.d")


def confined() -> bool:
    """Whether we may have only a part of the node. A GPU that we can't see is then somebody else's, and not missing."""
    some = os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all"
    return os.geteuid() != 0 or some or any(mark in os.environ for mark in _MARKS)


def in_job() -> bool:
    """Whether we run in a batch job or a guarded one, whose devices we may load although the node is not idle."""
    from nodevet.host.job_probes import is_guarded  # the idle agent does without it

    return any(mark in os.environ for mark in (*JOB_MARKS, "HQ_JOB_ID")) or is_guarded(os.getpid())


def has_own_devices() -> bool:
    """Whether a scheduler or a container has given us a part of the node."""
    marks = (*_MARKS, "NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST")
    return in_job() or any(mark in os.environ for mark in marks)


async def in_container(host: Host) -> bool:
    """Whether we are in a container, where the bus also shows devices that we were not given."""
    return any([await host.folders(mark) for mark in _CONTAINER_MARKS])
