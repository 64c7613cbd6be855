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
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.supervisor import ASK_EVERY
from nodevet.runtime import locks
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.keeper import Ending
from nodevet.schedulers.ray.launch import LABELS, RESOURCES
from nodevet.schedulers.ray.supervisor import RaySupervisor
from nodevet.schedulers.ray.worker import RayWorker

WAIT = 15.0  # seconds that the hub may hold a report
AFTER_A_FAILED_START = 10.0
log = logging.getLogger(__name__)


class PoolHost:
    """Reports this host's state to the hub, and follows the lease in the hub's answer."""

    def __init__(self, supervisor: RaySupervisor, hub: HubClient, pool: str, host: str) -> None:
        self._supervisor = supervisor
        self._hub = hub
        self._pool = pool
        self._host = host
        self._report = HostReport(pool=pool, host=host, obstacle="it is being checked", wait=WAIT)
        self._lease: Lease | None = None  # as the hub last said
        self._report_changed = asyncio.Event()
        self._answered = asyncio.Event()
        self._report_sent = asyncio.Event()

    async def run(self) -> int:
        """Serves leases for ever. While the hub is away, everything stays as it is."""
        self._lock = await self._lock_host()
        sending = asyncio.create_task(self._send_reports())
        try:
            obstacle = await self._supervisor.find_obstacle(fresh=True)
            while True:
                if obstacle:
                    self._set_report(obstacle=obstacle.reason)
                    await self._supervisor.wait_for_recovery(obstacle)
                obstacle = await self._idle()
                if self._lease:
                    obstacle = await self._serve(self._lease)
        finally:
            self._set_report(obstacle="its supervisor has stopped", phase=Phase.ENDED, lease=self._report.lease, wait=0)
            await set_or_after(self._report_sent, 2)
            sending.cancel()

    async def _lock_host(self) -> int:
        """Waits for this host's lock. The hub would take a second supervisor for a restart, and end the lease."""
        make_folder(folder := Path(gate.user_folder()), 0o700)
        told = False
        while True:
            with contextlib.suppress(BadInput):
                return locks.lock_file(folder / f"ray-{self._host}.lock", "")
            if not told:
                log.warning("waiting for another supervisor of %s, or its worker, to end", self._host)
            told = True
            await asyncio.sleep(ASK_EVERY)

    async def _idle(self) -> Obstacle | None:
        self._set_report()
        while not (obstacle := await self._supervisor.find_obstacle()) and not self._lease:
            self._answered.clear()
            await set_or_after(self._answered, ASK_EVERY)
        return obstacle

    async def _serve(self, lease: Lease) -> Obstacle | None:
        log.info("leased as %s", lease.id)
        more = {"RAY_CLOUD_INSTANCE_ID": lease.id, "RAY_NODE_TYPE_NAME": lease.tags.get("ray-user-node-type", "")}
        more |= {LABELS: json.dumps(lease.labels), RESOURCES: json.dumps(_whole(lease.resources))}
        worker = None
        while self._holds(lease) and (
            not worker or worker.ending is Ending.HEADLESS or (worker.ending is Ending.FAILED and not worker.reason)
        ):
            if worker:  # a head that restarts takes its raylets with it, but not their leases
                self._set_report(lease=lease.id, phase=Phase.STARTING)
                await self._while_held(lease, AFTER_A_FAILED_START * (worker.ending is Ending.FAILED))
            self._set_report(lease=lease.id, phase=Phase.CHECKING)
            if await self._supervisor.find_obstacle(fresh=True) or not self._holds(lease):
                break
            self._set_report(lease=lease.id, phase=Phase.STARTING)
            async with self._supervisor.started(None, more, [self._lock]) as worker:
                await self._follow_worker(worker, lease)
        obstacle = await self._supervisor.find_obstacle(fresh=True)
        drained_for = worker.reason if worker and self._holds(lease) else ""
        self._set_report(lease=lease.id, phase=Phase.ENDED, obstacle=obstacle.reason if obstacle else drained_for)
        await self._while_held(lease, None)
        return obstacle or (Obstacle(drained_for) if drained_for and self._supervisor.counts_passes else None)

    async def _follow_worker(self, worker: RayWorker, lease: Lease) -> None:
        while not worker.ended.is_set():
            if worker.address:
                self._set_report(lease=lease.id, phase=Phase.JOINED, address=worker.address)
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
                    self._answered.clear()
                    await self._answered.wait()

    def _set_report(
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
            self._report_changed.set()
            self._report_sent.clear()

    async def _send_reports(self) -> None:
        """Sends each new report at once. The hub holds a repeated one until it has a change to tell."""
        last_error, told, sender = "", None, secrets.token_hex(4)
        for number in itertools.count():
            self._report_changed.clear()
            report = self._report
            sent = replace(report, sender=sender, number=number, wait=report.wait * (report == told))
            asking = in_thread(partial(self._hub.post, "leases/report", sent, Leases))
            if report == told:
                news: asyncio.Future[Any] = asyncio.create_task(self._report_changed.wait())
                await asyncio.wait([asking, news], return_when=asyncio.FIRST_COMPLETED)
                news.cancel()
                if not asking.done():
                    continue
            try:
                lease = next(iter((await asking).leases), None)
            except NodevetError as error:
                if last_error != (last_error := str(error)):
                    log.warning("%s; trying again", last_error)
                told = None
                await asyncio.sleep(random.uniform(0.5, 3))
                continue
            self._lease, last_error, told = lease, "", report
            self._answered.set()
            if report == self._report:
                self._report_sent.set()
            if (lease.id if lease else "") != report.lease:  # the hub would answer at once again
                await set_or_after(self._report_changed, 1)


def _whole(resources: dict[str, float]) -> dict[str, float]:
    """Ray wants its CPUs and GPUs as integers."""
    return {name: int(amount) if amount.is_integer() else amount for name, amount in resources.items()}
