"""Asks Slurm how a job ended. The Epilog is told status 0 for a success, but also for a job that Slurm itself ended."""

import asyncio
import contextlib
import random
import time

from nodevet.agent.handle import EndedJob, JobEnding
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

    async def find_ending(self, job: EndedJob) -> JobEnding | None:
        """How the job ended, or None if Slurm doesn't say in time."""
        ended_at = time.time()
        await asyncio.sleep(random.uniform(0, min(job.nodes / NODES_A_SECOND, 60)))
        for pause in PAUSES:
            await asyncio.sleep(pause)
            if not self._limit.try_take(time.monotonic()):
                return None
            with contextlib.suppress(SlurmError):
                if not (run := await self._controller.find_run(job.id)):
                    return None
                if run.restarts and run.started > ended_at:  # this is its next run already
                    return JobEnding.REQUEUED
                if run.state != "COMPLETING":
                    return _ENDINGS.get(run.state)
        return None
