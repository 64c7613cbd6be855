"""`ray worker --pool`: offers the host to the hub, and runs a worker for as long as it is leased."""

import asyncio
import contextlib
import itertools
import json
import logging
import random
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nodevet.api import gate
from nodevet.api.folders import make_folder
from nodevet.api.hub_client import HubClient
from nodevet.api.leases import HostReport, Lease, Leases, Phase
from nodevet.errors import BadInput, NodevetError
from nodevet.runtime import locks
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.launch import LABELS, RESOURCES
from nodevet.schedulers.ray.supervisor import LOOK_EVERY, Fitness, Supervisor
from nodevet.schedulers.ray.worker import RayWorker

WAIT = 15.0  # seconds that the hub may hold a report
AFTER_A_FAILED_START = 10.0
log = logging.getLogger(__name__)


class Tenant:
    def __init__(self, supervisor: Supervisor, hub: HubClient, pool: str, host: str) -> None:
        self._supervisor = supervisor
        self._hub = hub
        self._pool, self._host = pool, host
        self._report = HostReport(pool=pool, host=host, obstacle="it is being checked", wait=WAIT)
        self._lease: Lease | None = None  # as the hub last said
        self._to_tell, self._heard, self._told = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run(self) -> int:
        """For ever. While the hub is away, everything stays as it is."""
        self._lock = await self._be_the_only_one()
        talking = asyncio.create_task(self._talk())
        try:
            fitness = await self._supervisor.fitness(fresh=True)
            while True:
                if fitness.obstacle:
                    self._say(obstacle=fitness.obstacle)
                    await self._supervisor.recovery(fitness.obstacle)
                fitness = await self._idle()
                if self._lease:
                    fitness = await self._serve(self._lease)
        finally:
            self._say(obstacle="its supervisor has stopped", phase=Phase.ENDED, lease=self._report.lease, wait=0)
            await set_or_after(self._told, 2)
            talking.cancel()

    async def _be_the_only_one(self) -> int:
        """A second supervisor would look to the hub like a restart, and end the first one's lease."""
        make_folder(folder := Path(gate.user_folder()), 0o700)
        told = False
        while True:
            with contextlib.suppress(BadInput):
                return locks.lock_file(folder / f"ray-{self._host}.lock", "")
            if not told:
                log.warning("waiting for another supervisor of %s, or its worker, to end", self._host)
            told = True
            await asyncio.sleep(LOOK_EVERY)

    async def _idle(self) -> Fitness:
        self._say()
        while not (fitness := await self._supervisor.fitness()).obstacle and not self._lease:
            self._heard.clear()
            await set_or_after(self._heard, LOOK_EVERY)
        return fitness

    async def _serve(self, lease: Lease) -> Fitness:
        log.info("leased as %s", lease.id)
        more = {"RAY_CLOUD_INSTANCE_ID": lease.id, "RAY_NODE_TYPE_NAME": lease.tags.get("ray-user-node-type", "")}
        more |= {LABELS: json.dumps(lease.labels), RESOURCES: json.dumps(_whole(lease.resources))}
        worker = None
        while self._holds(lease) and (
            not worker or worker.how == "headless" or (worker.how == "failed" and not worker.reason)
        ):
            if worker:  # a head that restarts takes its raylets with it, but not their leases
                self._say(lease=lease.id, phase=Phase.STARTING)
                await self._while_held(lease, AFTER_A_FAILED_START * (worker.how == "failed"))
            self._say(lease=lease.id, phase=Phase.CHECKING)
            if (fitness := await self._supervisor.fitness(fresh=True)).obstacle or not self._holds(lease):
                break
            self._say(lease=lease.id, phase=Phase.STARTING)
            async with self._supervisor.shift(fitness, more, [self._lock]) as worker:
                await self._attend(worker, lease)
        obstacle = (await self._supervisor.fitness(fresh=True)).obstacle
        sick = worker.reason if worker and self._holds(lease) else ""
        self._say(lease=lease.id, phase=Phase.ENDED, obstacle=obstacle or sick)
        await self._while_held(lease, None)
        return Fitness(obstacle or (sick if self._supervisor.health.polls else ""))

    async def _attend(self, worker: RayWorker, lease: Lease) -> None:
        while not worker.ended.is_set():
            if worker.address:
                self._say(lease=lease.id, phase=Phase.JOINED, address=worker.address)
            if not self._holds(lease):
                worker.terminate("its lease has ended")
                await worker.ended.wait()
            await set_or_after(worker.ended, 0.2)

    def _holds(self, lease: Lease) -> bool:
        return bool(self._lease and self._lease.id == lease.id)

    async def _while_held(self, lease: Lease, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._holds(lease):
                    self._heard.clear()
                    await self._heard.wait()

    def _say(
        self,
        *,
        obstacle: str = "",
        lease: str = "",
        phase: Phase = Phase.WAITING,
        address: str = "",
        wait: float = WAIT,
    ) -> None:
        report = HostReport(
            pool=self._pool, host=self._host, obstacle=obstacle, lease=lease, phase=phase, address=address, wait=wait
        )
        if report != self._report:
            self._report = report
            self._to_tell.set()
            self._told.clear()

    async def _talk(self) -> None:
        """News is told at once, and only then waited on."""
        complaint, told, sender = "", None, secrets.token_hex(4)
        for number in itertools.count():
            self._to_tell.clear()
            report = self._report
            sent = replace(report, sender=sender, number=number, wait=report.wait * (report == told))
            asking = in_thread(partial(self._hub.post, "leases/report", sent, Leases))
            asking.add_done_callback(lambda done: done.cancelled() or done.exception())
            if report == told:
                news: asyncio.Future[Any] = asyncio.create_task(self._to_tell.wait())
                await asyncio.wait([asking, news], return_when=asyncio.FIRST_COMPLETED)
                news.cancel()
                if not asking.done():
                    continue
            try:
                lease = next(iter((await asking).leases), None)
            except NodevetError as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s; trying again", complaint)
                told = None
                await asyncio.sleep(random.uniform(0.5, 3))
                continue
            self._lease, complaint, told = lease, "", report
            self._heard.set()
            if report == self._report:
                self._told.set()
            if (lease.id if lease else "") != report.lease:  # the hub would answer at once again
                await set_or_after(self._to_tell, 1)


def _whole(resources: dict[str, float]) -> dict[str, float]:
    """Ray wants its CPUs and GPUs as integers."""
    return {name: int(amount) if amount.is_integer() else amount for name, amount in resources.items()}
