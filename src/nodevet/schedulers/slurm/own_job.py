"""Asks Slurm about the job that we run in, as its user, with the commands on that user's PATH."""

import contextlib
import os
import re
import subprocess
from typing import NamedTuple

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from nodevet.model import one_line
from nodevet.schedulers.slurm.state import SlurmError, parse_job_gpus

TIMEOUT = 30
_NOT_BY_NODE = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU")


class GpuShare(NamedTuple):
    """What a step of one task a node must ask for, to get the job's GPUs."""

    per_node: int = 0  # 0 leaves it to Slurm
    complete: bool = True  # False if that leaves out some of them


def own_id() -> str:
    """The last task of an array has the array's own id, which would stand for all its tasks."""
    get = os.environ.get
    return f"{get('SLURM_ARRAY_JOB_ID')}_{task}" if (task := get("SLURM_ARRAY_TASK_ID")) else get("SLURM_JOB_ID", "")


def find_gpu_share() -> GpuShare:
    """By default a step gets all the GPUs only of a job that has asked for them by the node."""
    if not (any(name in os.environ for name in _NOT_BY_NODE) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")):
        return GpuShare()
    with contextlib.suppress(SlurmError):
        return parse_gpu_share(run_client("scontrol", "-d", "show", "job", own_id()))
    return GpuShare(complete=False)


def parse_gpu_share(text: str) -> GpuShare:
    """Reads `scontrol -d show job`, which has a line for each group of like nodes."""
    lines = re.finditer(r"^[ \t]+Nodes=(\S+) CPU_IDs=.*$", text, re.MULTILINE)
    counts = {len(parse_job_gpus(line[0], "".join(node_names(line[1])[:1])) or ()) for line in lines}
    return GpuShare(min(counts, default=0), complete=len(counts) == 1 and 0 not in counts)


def node_names(hosts: str) -> list[str]:
    """The names in one of Slurm's host lists, in their own letter case. Empty if it is none."""
    try:
        return list(NodeSet(hosts, resolver=RESOLVER_NOGROUP))
    except NodeSetException:
        return []


def run_client(*command: str, input: str = "") -> str:
    """The output of one of Slurm's commands. Raises `SlurmError`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, input=input, env=environment, capture_output=True, errors="surrogateescape", timeout=TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"cannot run {command[0]}: {getattr(error, 'strerror', 'it gave no answer')}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {one_line(done.stderr) or f'status {done.returncode}'}")
    return done.stdout
