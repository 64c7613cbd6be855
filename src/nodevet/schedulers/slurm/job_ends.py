"""Asks Slurm when a job began, and how it ended: the Epilog is also told 0 for a job that Slurm itself ended."""

import asyncio
import contextlib
import random
import time

from nodevet.agent.handle import EndedJob, JobEnding, JobRun
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.state import SlurmError

BURST, ONE_EVERY = 30, 2.0  # the limit on one node's questions
PAUSES = (0.5, 2, 8, 30, 60)  # seconds before each question; a job is COMPLETING until its last Epilog has ended
NODES_A_SECOND = 100  # of one job, that ask
_ENDINGS = {
    "COMPLETED": JobEnding.SUCCEEDED,
    "TIMEOUT": JobEnding.TIMED_OUT,
    "DEADLINE": JobEnding.TIMED_OUT,
    "CANCELLED": JobEnding.CANCELLED,
    "PREEMPTED": JobEnding.PREEMPTED,
    "NODE_FAIL": JobEnding.LOST_A_NODE,
    "BOOT_FAIL": JobEnding.LOST_A_NODE,
    "FAILED": JobEnding.FAILED,
    "OUT_OF_MEMORY": JobEnding.FAILED,
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"), JobEnding.REQUEUED),
}


class JobEndFinder:
    def __init__(self, controller: SlurmController) -> None:
        self._controller = controller
        self._limit = TokenBucket(BURST, ONE_EVERY)

    async def find_ending(self, job: EndedJob) -> JobRun:
        """How the job ended and when it began, as far as Slurm says in time. A job with a status takes one question."""
        ended_at, started = time.time(), None
        await asyncio.sleep(random.uniform(0, min(job.nodes / NODES_A_SECOND, 60)))
        for pause in (0,) if job.status else PAUSES:
            await asyncio.sleep(pause)
            if not self._limit.try_take(time.monotonic()):
                break
            with contextlib.suppress(SlurmError):
                if not (run := await self._controller.find_run(job.id)):
                    break
                if run.restarts and run.started > ended_at:  # this is its next run already
                    return JobRun(JobEnding.REQUEUED, started)
                ending = _ENDINGS.get(run.state)
                # Once the job is requeued or runs again, the time is that of its next run.
                if 0 < run.started <= ended_at and ending is not JobEnding.REQUEUED and run.state != "RUNNING":
                    started = run.started
                if run.state != "COMPLETING":
                    return JobRun(ending, started)
        return JobRun(None, started)
