"""Names the processes that a finished job has left on a GPU, and ends them if the site asks for that."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.checks import warned
from nodevet.checks.gpu.known import gpu_name
from nodevet.checks.gpu.survey import GpuSurvey
from nodevet.host import Host, Hung, leftover_probes, lineage_probes
from nodevet.model import Finding, Occurrence, Remedy
from nodevet.policy.codes import CodeSeverity

_OVER = {"COMPLETING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED"}


class GpuProcess(NamedTuple):
    pid: int
    name: str
    start_ticks: int
    zombie: bool
    job: str  # the Slurm job that it came from, if none of that job's processes is its ancestor any more


@dataclass
class LeftoverFinder:
    """Tells leftovers from running work. It keeps what saves a search of all processes at each poll."""

    steps: dict[str, int] = field(default_factory=dict)
    zombie_since: dict[int, float] = field(default_factory=dict)

    async def judge(self, host: Host, survey: GpuSurvey) -> list[Finding]:
        users = {subject: gpu.pids for subject, gpu in survey.nvidia.items() if gpu.usable}
        users |= {subject: list(card.pids) for subject, card in survey.amd.items()}
        # A large process is slow to end, so a zombie counts only at the next poll.
        left = await self._find(host, sorted({pid for pids in users.values() for pid in pids}), survey.options.every)
        if left and any(check.deep for check in survey.options.neighbours):
            left = await _without_our_tests(host, left)
        wanted = survey.options.end_leftovers and survey.options.codes.get("gpu-leftover") is not CodeSeverity.IGNORE
        ended = await _end(host, left) if wanted and host.may_act and not survey.confined else set()
        findings = []
        for subject, pids in users.items():
            device = survey.known_gpus.by_subject[subject].device
            name, own = gpu_name(subject, device), [each for each in left if each.pid in pids]
            if gone := [each for each in own if each.pid in ended]:
                finding = _finding(subject, "gpu-leftover-ended", f"ended what a finished job left on {name}", gone)
                findings.append(replace(finding, remedy=Remedy.RESTART_JOB, occurrence=Occurrence(datetime.now(UTC))))
            if still := [each for each in own if each.pid not in ended]:
                finding = _finding(subject, "gpu-leftover", f"{name} is held by what a finished job left", still)
                findings.append(replace(finding, device=device))
        return findings

    async def _find(self, host: Host, pids: list[int], patience: float) -> list[GpuProcess]:
        proc, now = host.path("/proc"), host.clock()
        rows = await host.probe("the GPUs' processes", leftover_probes.describe, proc, pids) if pids else []
        processes = [GpuProcess(*row) for row in rows]
        self.zombie_since = {each.pid: self.zombie_since.get(each.pid, now) for each in processes if each.zombie}
        jobs = {each.job for each in processes if each.job}
        for candidates in (list(self.steps.values()), None) if jobs else ():
            self.steps = await host.probe("Slurm's steps", leftover_probes.find_steps, proc, candidates)
            if jobs <= self.steps.keys():
                break
        return [
            each
            for each in processes
            if (now - self.zombie_since[each.pid] >= patience if each.zombie else each.job not in ("", *self.steps))
        ]


async def _without_our_tests(host: Host, processes: list[GpuProcess]) -> list[GpuProcess]:
    """Leaves out what descends from the agent. A test may have a job's environment or cgroup, which it got from us."""
    pids = [each.pid for each in processes]
    ours = await host.probe(
        "the GPUs' processes", lineage_probes.find_descendants, host.path("/proc"), pids, os.getpid()
    )
    return [each for each in processes if each.pid not in ours]


def _finding(subject: str, code: str, what: str, processes: Sequence[GpuProcess]) -> Finding:
    names = ", ".join(f"{each.name} (pid {each.pid}{', a zombie' * each.zombie})" for each in processes[:5])
    more = f" and {len(processes) - 5} more" if len(processes) > 5 else ""
    # Only operators may learn of other users' jobs.
    evidence = "\n".join(f"pid {each.pid} is from job {each.job}" for each in processes if each.job)
    return replace(warned(subject, code, f"{what}: {names}{more}"), evidence=evidence)


async def _end(host: Host, processes: Sequence[GpuProcess]) -> set[int]:
    """Kills the processes whose job is over by Slurm's own word, and returns their ids."""
    by_job = defaultdict(list)
    for each in processes:
        if each.job and not each.zombie:
            by_job[each.job].append(each)
    ended = set()
    for job, own in by_job.items():
        with contextlib.suppress(Hung, OSError):
            if (end := await _find_end(host, job)) is None:
                continue
            for each in own:
                if await host.probe(f"pid {each.pid}", leftover_probes.kill, each.pid, each.start_ticks, end):
                    ended.add(each.pid)
    return ended


async def _find_end(host: Host, job: str) -> int | None:
    """When Slurm says that the job ended. A job of several nodes can have no step on this one, and still be running."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T %e"]
    done = await host.run(command, {"SLURM_TIME_FORMAT": "%s"}, subject="squeue")
    rows = re.findall(rf"^{job} (\w+) ([0-9]+)$", done.stdout, re.MULTILINE)  # an array's id lists all its tasks
    return next((int(end) for state, end in rows if state in _OVER), None)
