"""Requeues the jobs that a fault hits, so that they start again on good nodes."""

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.api.fleet import Disruption
from nodevet.model import Scope
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.state import SlurmError, SlurmJob, SlurmNode


def reprieve(job: SlurmJob, max_requeues: int) -> str:
    """Why a job that is hit is left to run, or "". Ending it for good would be worse than its chance here."""
    if not job.requeueable:
        return "it cannot be requeued"
    if job.restarts >= max_requeues:
        return f"it has been requeued {job.restarts} times"
    return ""


class JobEvictor:
    def __init__(self, agent: Agent, controller: SlurmController, max_requeues: int) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._controller = controller
        self._max_requeues = max_requeues
        self._told: set[str] = set()

    async def evict(self, node: SlurmNode) -> None:
        """Only for a node that is out: else the jobs would come straight back."""
        jobs = [job for job in await self._controller.jobs() if job.state != "COMPLETING"]
        self._told &= {job.id for job in jobs}
        for job in jobs:
            try:
                await self._consider(job, node)
            except SlurmError as trouble:  # it may just have ended; the next look tries again
                await self._spare(job, str(trouble))

    async def _consider(self, job: SlurmJob, node: SlurmNode) -> None:
        whole_node = any(fault.scope is Scope.NODE for fault in policy.disruptions(self._ledger.verdict))
        gpus = await self._controller.job_gpus(job) if node.counts_gpus and not whole_node else None
        if not (hits := policy.disruptions(self._ledger.verdict, gpus)):
            return
        if why := reprieve(job, self._max_requeues) or await self._agent.permit(Disruption.EVICT):
            await self._spare(job, why)
        elif policy.disruptions(self._ledger.verdict, gpus):  # the asking took time
            await self._controller.requeue(job)
            await self._ledger.record_event(
                "slurm-evicted", f"requeued job {job.id}: {hits[0].check}: {hits[0].message}"
            )

    async def _spare(self, job: SlurmJob, why: str) -> None:
        if job.id not in self._told:
            self._told.add(job.id)
            await self._ledger.record_event("slurm-not-evicted", f"left job {job.id} running: {why}")
