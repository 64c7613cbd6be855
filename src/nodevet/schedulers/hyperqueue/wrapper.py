"""`hq worker`: keeps a worker running only while its node is well."""

import asyncio
import contextlib
import logging
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.command import OWN_75
from nodevet.jobs.health import Health
from nodevet.jobs.stopping import until_told_to_stop
from nodevet.schedulers.hyperqueue.arguments import Commands
from nodevet.schedulers.hyperqueue.server import serving
from nodevet.schedulers.hyperqueue.shift import Shift
from nodevet.schedulers.hyperqueue.tally import RequeueCount
from nodevet.schedulers.hyperqueue.worker import HqWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wrapper:
    commands: Commands
    health: Health
    rejoin: bool
    recover_after: int
    every: float
    grace: float
    stop_timeout: float
    max_requeues: int
    tally: RequeueCount = field(default_factory=RequeueCount)

    async def run(self) -> int:
        """The exit status. A signal to us becomes a stop request, which unlike a signal to the worker is no crash."""
        return await until_told_to_stop(self._work())

    async def _work(self) -> int:
        if obstacle := await self.health.obstacle(fresh=True):
            log.warning("the worker was not started: %s", obstacle)
        status = NODE_AT_FAULT if obstacle else await self._shift()
        while status == NODE_AT_FAULT and self.rejoin:
            await self._recovery()
            status = await self._shift()
        return status

    async def _recovery(self) -> None:
        log.info("waiting for the node to pass %d times in a row", self.recover_after)
        passes = 0
        while passes < self.recover_after:
            await asyncio.sleep(self.every)
            passes = 0 if await self.health.obstacle(fresh=True) or self.health.doubt else passes + 1

    async def _shift(self) -> int:
        with _private_socket() as (path, listener):
            worker = HqWorker(self.commands, path, self.stop_timeout)
            shift = Shift(worker, self.health, self.tally, self.grace)
            async with serving(listener, shift, self.max_requeues), worker.started():
                watching = asyncio.create_task(self.health.watch(self.every, shift.alarm))
                ended, due = asyncio.create_task(worker.wait()), asyncio.create_task(shift.until_stop_is_due())
                try:
                    await asyncio.wait([ended, due], return_when=asyncio.FIRST_COMPLETED)
                    status = NODE_AT_FAULT if shift.reason else OWN_75 if ended.result() == 75 else ended.result()
                except asyncio.CancelledError:
                    shift.close("told to end")
                    raise
                finally:
                    for task in (watching, ended, due):
                        task.cancel()
        return status


@contextlib.contextmanager
def _private_socket() -> Iterator[tuple[Path, socket.socket]]:
    # Not under TMPDIR, which may be shared between hosts, or too long for a socket.
    with (
        tempfile.TemporaryDirectory(prefix="nodevet-hq-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/guards.sock")
        yield Path(folder, "guards.sock"), listener
