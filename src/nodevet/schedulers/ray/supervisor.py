"""`ray worker`: runs a Ray worker on the node's good GPUs, and drains it when the node calls for that."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from nodevet import policy
from nodevet.api.client import Client
from nodevet.api.job_gpus import JobGpus
from nodevet.errors import NodevetError
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import ASK_EVERY, WorkerSupervisor, private_socket
from nodevet.model import Remedy, Scope, State, Verdict
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.failure import AGENT_VARIABLE, ANNOUNCED_SUFFIX, SOCKET_VARIABLE
from nodevet.schedulers.ray.keeper import Ending
from nodevet.schedulers.ray.launch import RayCommand
from nodevet.schedulers.ray.presence import counting_as_job
from nodevet.schedulers.ray.task_server import TaskServer
from nodevet.schedulers.ray.worker import RayWorker

FATAL, ORDINARY, STOP = 5.0, 60.0, 20.0  # drain deadlines, in seconds; the last fits Slurm's and Kubernetes' 30
GoodGpus = tuple[str, ...] | None  # the UUIDs of those that are left; None if none is out
log = logging.getLogger(__name__)


@dataclass
class RaySupervisor(WorkerSupervisor):
    """`deadline` replaces the drain deadlines. With `without_bad_gpus`, a worker joins while some GPUs are out."""

    command: RayCommand
    labels: Callable[[], Awaitable[Mapping[str, str]]]
    deadline: float | None
    without_bad_gpus: bool

    @property
    def counts_passes(self) -> bool:
        return self.gate.runs_checks  # an agent has a probation of its own

    async def run_worker(self) -> int | Obstacle:
        gpus = await self.usable_gpus()
        while not isinstance(gpus, Obstacle):
            async with self.started(gpus) as worker:
                await worker.ended.wait()
            gpus = await self.usable_gpus(fresh=True)
            if worker.reason and (self.counts_passes or not self.rejoin):
                return Obstacle(worker.reason)
            if not (worker.reason or worker.ending is Ending.DRAINED or isinstance(gpus, Obstacle)):
                log.warning("the worker has ended, and the node is not at fault")
                return worker.status
        return gpus

    async def find_obstacle(self, *, fresh: bool = False) -> Obstacle | None:
        return gpus if isinstance(gpus := await self.usable_gpus(fresh=fresh), Obstacle) else None

    async def usable_gpus(self, *, fresh: bool = False) -> GoodGpus | Obstacle:
        """The GPUs that a worker may join with, or why it may not join."""
        if not (obstacle := await super().find_obstacle(fresh=fresh)):
            return None
        if not self.without_bad_gpus or not (verdict := await self.verdict()):
            return obstacle
        confined = len(verdict.gpus) <= len(self.job.gpus.on_node or ())  # it lists no more than Slurm gave us
        ours = policy.subjects_of(verdict, self.job.gpus.as_seen(confined))
        good = [gpu for gpu in verdict.gpus if gpu.uuid and gpu.index is not None and gpu.state is not State.UNHEALTHY]
        good.sort(key=lambda gpu: gpu.index or 0)
        held = verdict.closing_hold.subjects if verdict.closing_hold else ()
        left = tuple(gpu.uuid for gpu in good if (ours is None or gpu.subject in ours) and gpu.subject not in held)
        ask = partial(self.gate.find_obstacle, self._job_on(left), starts=False)
        return left if left and not await in_thread(ask) else obstacle

    async def verdict(self) -> Verdict | None:
        """The agent's verdict, or else the fallback's that knows the GPUs."""
        reply = await in_thread(partial(self.gate.ask, ["ping"]))
        if reply and reply.answered:
            with contextlib.suppress(NodevetError), Client(f"unix://{reply.socket}") as client:
                return await in_thread(client.verdict)
        assessment = await in_thread(partial(self.gate.assess, reply, fresh=False))
        verdicts = [source.verdict for source in assessment.sources if source.verdict.gpus] if assessment else []
        return max(verdicts, key=lambda verdict: len(verdict.faults), default=None)

    @contextlib.asynccontextmanager
    async def started(
        self, gpus: GoodGpus, more: Mapping[str, str] = {}, locks: Sequence[int] = ()
    ) -> AsyncIterator[RayWorker]:
        """A worker that is drained when the node calls for it. `more` is added to its environment."""
        env = self.command.environment(await self.labels(), gpus, more)
        log.info("starting a worker%s", "" if gpus is None else f" with the {len(gpus)} good GPUs")
        with private_socket("ray") as (path, listener):
            env[SOCKET_VARIABLE] = str(path)
            env.setdefault(AGENT_VARIABLE, self.gate.sockets[0])
            worker = RayWorker(self._stop_deadline, partial(os.path.exists, f"{path}{ANNOUNCED_SUFFIX}"))
            tasks = TaskServer(worker, self.gate, self.job, gpus, ORDINARY if self.deadline is None else self.deadline)
            async with (
                counting_as_job(self.gate, self._job_on(gpus)),
                tasks.serving(listener),
                worker.started(self.command.python, self.command.argv(gpus), env, locks),
            ):
                guard = asyncio.create_task(self._guard(worker, gpus))
                try:
                    yield worker
                finally:
                    guard.cancel()

    @property
    def _stop_deadline(self) -> float:
        return STOP if self.deadline is None else self.deadline

    def _job_on(self, gpus: GoodGpus) -> Job:
        return self.job if gpus is None else Job(gpus=JobGpus(list(gpus)))

    async def _guard(self, worker: RayWorker, gpus: GoodGpus) -> None:
        job, hit, faults = self._job_on(gpus), asyncio.Event(), list[str]()

        def alarm(fault: str) -> None:
            faults.append(fault)
            hit.set()

        with self.watching(job, alarm):
            while not faults:
                # A shared fault or a hold keeps new tasks out, and ends none. Ray can't undrain after a blip.
                if obstacle := await in_thread(partial(self.gate.find_obstacle, job, confirmed=True, starts=False)):
                    await set_or_after(hit, 0.1)
                    if not faults:
                        worker.drain(obstacle.reason, self._stop_deadline, enforce=False)
                elif gpus is not None and (now := await self.usable_gpus()) != gpus and not isinstance(now, Obstacle):
                    worker.retire_if_idle("a GPU is back")
                await set_or_after(hit, ASK_EVERY)
        worker.drain(faults[0], await self._drain_deadline(gpus))

    async def _drain_deadline(self, gpus: GoodGpus) -> float:
        """The seconds that tasks get after a fault. They are few if nothing on the node can be trusted to finish."""
        if self.deadline is not None:
            return self.deadline
        faults = policy.disruptions(verdict, gpus) if (verdict := await self.verdict()) else []
        fatal = any(fault.scope is Scope.NODE and fault.remedy in (Remedy.REBOOT, Remedy.REPLACE) for fault in faults)
        return FATAL if fatal else ORDINARY
