"""`ray worker`: keeps a worker in the cluster only while its node is well."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from nodevet import policy
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.health import Health
from nodevet.model import Remedy, Scope, State
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.launch import Launch
from nodevet.schedulers.ray.worker import RayWorker

FATAL, ORDINARY, STOP = 5.0, 60.0, 20.0  # drain deadlines, in seconds; the last fits Slurm's and Kubernetes' 30
LOOK_EVERY = 1.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitness:
    obstacle: str = ""
    gpus: tuple[str, ...] | None = None  # those that are left, if some are out

    @property
    def words(self) -> list[str]:
        return [] if self.gpus is None else [f"gpus={','.join(self.gpus)}"]


@dataclass(frozen=True)
class Supervisor:
    launch: Launch
    health: Health
    labels: Callable[[], Awaitable[Mapping[str, str]]]
    every: float
    recover_after: int
    deadline: float | None
    without_bad_gpus: bool

    async def run(self, rejoin: bool) -> int:
        """The exit status."""
        fitness = await self.fitness(fresh=True)
        while True:
            if fitness.obstacle and not rejoin:
                log.warning("no worker is started: %s", fitness.obstacle)
                return NODE_AT_FAULT
            if fitness.obstacle:
                fitness = await self.recovery(fitness.obstacle)
            async with self.shift(fitness) as worker:
                await worker.ended.wait()
            fitness = await self.fitness(fresh=True)
            if worker.reason and not rejoin:
                return NODE_AT_FAULT
            if not (worker.reason or worker.how == "drained" or fitness.obstacle):
                log.warning("the worker has ended, and the node is not at fault")
                return worker.status
            if worker.reason and self.health.polls:  # an agent has a probation of its own
                fitness = Fitness(fitness.obstacle or worker.reason)

    async def fitness(self, *, fresh: bool = False) -> Fitness:
        if not (obstacle := await self.health.obstacle(fresh=fresh)):
            return Fitness()
        if not self.without_bad_gpus or not (verdict := await self.health.verdict()):
            return Fitness(obstacle)
        ours = policy.subjects_of(verdict, self.health.gpus)
        good = [gpu for gpu in verdict.gpus if gpu.uuid and gpu.index is not None and gpu.state is not State.UNHEALTHY]
        good.sort(key=lambda gpu: gpu.index or 0)
        rest = Fitness("", tuple(gpu.uuid for gpu in good if ours is None or gpu.subject in ours))
        return rest if rest.gpus and not await self.health.obstacle(rest.words) else Fitness(obstacle)

    async def recovery(self, obstacle: str) -> Fitness:
        log.warning("waiting for the node: %s", obstacle)
        passes = 0
        while True:
            await asyncio.sleep(self.every if self.health.polls else LOOK_EVERY)
            fitness = await self.fitness(fresh=self.health.polls)
            passes = 0 if fitness.obstacle or self.health.doubt else passes + 1
            if passes >= (self.recover_after if self.health.polls else 1):
                return fitness

    @contextlib.asynccontextmanager
    async def shift(
        self, fitness: Fitness, more: Mapping[str, str] = {}, locks: Sequence[int] = ()
    ) -> AsyncIterator[RayWorker]:
        """A worker that is drained when the node calls for it. `more` is added to its environment."""
        env = self.launch.environment(await self.labels(), fitness.gpus, more)
        log.info("starting a worker%s", "" if fitness.gpus is None else f" with the {len(fitness.gpus)} good GPUs")
        worker = RayWorker(STOP if self.deadline is None else self.deadline)
        async with worker.started(self.launch.python, self.launch.command(fitness.gpus), env, locks):
            guard = asyncio.create_task(self._guard(worker, fitness))
            try:
                yield worker
            finally:
                guard.cancel()

    async def _guard(self, worker: RayWorker, fitness: Fitness) -> None:
        hit, alarms = asyncio.Event(), list[str]()

        def alarm(reason: str) -> None:
            alarms.append(reason)
            hit.set()

        async with asyncio.TaskGroup() as group:
            group.create_task(self.health.watch(self.every, alarm, fitness.words))
            while not alarms:
                # A shared fault or maintenance keeps new tasks out, and ends none.
                if obstacle := await self.health.obstacle(fitness.words):
                    await set_or_after(hit, 0.1)
                    if not alarms:
                        worker.drain(obstacle, STOP if self.deadline is None else self.deadline, enforce=False)
                elif fitness.gpus is not None and (now := await self.fitness()) != fitness and not now.obstacle:
                    worker.retire_if_idle("a GPU is back")
                await set_or_after(hit, LOOK_EVERY)
            worker.drain(alarms[0].removeprefix("the node is at fault: "), await self._deadline(fitness))

    async def _deadline(self, fitness: Fitness) -> float:
        """Short if nothing on the node can be trusted to finish."""
        if self.deadline is not None:
            return self.deadline
        faults = policy.disruptions(verdict, fitness.gpus) if (verdict := await self.health.verdict()) else []
        fatal = any(fault.scope is Scope.NODE and fault.remedy in (Remedy.REBOOT, Remedy.REPLACE) for fault in faults)
        return FATAL if fatal else ORDINARY
