"""Requeues the jobs that a fault hits, so that they start again on good nodes."""

from nodevet import policy
from nodevet.agent.handle import AgentHandle, Disruption
from nodevet.model import Decision, Refused, Scope
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.state import SlurmError, SlurmJob, SlurmNode


class JobEvictor:
    def __init__(self, handle: AgentHandle, controller: SlurmController, max_requeues: int) -> None:
        self._handle = handle
        self._controller = controller
        self._max_requeues = max_requeues
        self._left_running: set[str] = set()  # the jobs of which the history says so already

    async def evict(self, node: SlurmNode) -> None:
        """Requeues each job that is hit. The node must be drained, or the jobs would come straight back."""
        jobs = [job for job in await self._controller.jobs() if job.state != "COMPLETING"]
        self._left_running &= {job.id for job in jobs}
        for job in jobs:
            try:
                await self._requeue_if_hit(job, node)
            except SlurmError as error:  # it may just have ended; the next poll tries again
                await self._leave_running(job, str(error))

    async def _requeue_if_hit(self, job: SlurmJob, node: SlurmNode) -> None:
        handle = self._handle
        whole_node = any(fault.scope is Scope.NODE for fault in policy.evictions(handle.verdict))
        gpus = await self._controller.job_gpus(job) if node.counts_gpus and not whole_node else None
        if not (hits := policy.evictions(handle.verdict, gpus)):
            return
        if isinstance(answer := await self._may_requeue(job), Refused):
            await self._leave_running(job, answer.reason)
        elif policy.evictions(handle.verdict, gpus):  # the asking took time
            await self._controller.requeue(job.id)
            await handle.record_event("slurm-evicted", f"requeued job {job.id}: {hits[0].check}: {hits[0].message}")

    async def _may_requeue(self, job: SlurmJob) -> Decision:
        # Ending a job for good would be worse than its chance here.
        if not job.requeueable:
            return Refused("it cannot be requeued")
        if job.restarts >= self._max_requeues:
            return Refused(f"it has been requeued {job.restarts} times")
        return await self._handle.permit(Disruption.EVICT)

    async def _leave_running(self, job: SlurmJob, why: str) -> None:
        if job.id not in self._left_running:
            self._left_running.add(job.id)
            await self._handle.record_event("slurm-not-evicted", f"left job {job.id} running: {why}")
