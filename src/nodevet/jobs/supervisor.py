"""The one worker supervisor: it keeps a scheduler's worker running only while the node is well."""

import asyncio
import contextlib
import logging
import re
import signal
import socket
import struct
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.watch import watching
from nodevet.model.holds import HELD
from nodevet.runtime.threads import in_thread

ASK_EVERY = 1.0  # seconds between questions to an agent, which cost next to nothing
log = logging.getLogger(__name__)


@dataclass
class WorkerSupervisor(ABC):
    """A scheduler with workers of its own implements `run_worker`. `job` stands for the worker, and has its GPUs."""

    gate: Gate
    job: Job
    every: float
    recover_after: int
    rejoin: bool

    @abstractmethod
    async def run_worker(self) -> int | Obstacle:
        """Runs one worker. Returns why it had to leave the node, or else its own exit status."""

    async def run(self) -> int:
        """Runs workers until one ends by itself, or the node is bad and we don't `rejoin`. Returns the exit status."""
        if obstacle := await self.find_obstacle(fresh=True):
            log.warning("the worker was not started: %s", obstacle.reason)
        end = obstacle or await self.run_worker()
        while isinstance(end, Obstacle) and self.rejoin:
            await self.wait_for_recovery(end)
            end = await self.run_worker()
        return NODE_AT_FAULT if isinstance(end, Obstacle) else end

    async def find_obstacle(self, *, fresh: bool = False) -> Obstacle | None:
        """Why no worker may start, if none may."""
        return await in_thread(partial(self.gate.find_obstacle, self.job, fresh=fresh, starts=False))

    @property
    def counts_passes(self) -> bool:
        """Whether a recovery takes `recover_after` fresh passes. Otherwise the agent's word is enough."""
        return True

    async def wait_for_recovery(self, obstacle: Obstacle) -> None:
        log.warning("waiting for the node: %s", obstacle.reason)
        passes = 0
        while passes < (self.recover_after if self.counts_passes else 1):
            await asyncio.sleep(self.every if self.counts_passes else ASK_EVERY)
            passes = 0 if await self.find_obstacle(fresh=self.counts_passes) else passes + 1

    def watching(self, job: Job, alarm: Callable[[str], object]) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, calls `alarm` on our loop with each fault that the worker's tasks should be taken away from."""
        loop = asyncio.get_running_loop()
        return watching(self.gate, job, self.every, lambda fault: loop.call_soon_threadsafe(alarm, fault))


def is_hold(obstacle: Obstacle) -> bool:
    """Whether only a test or a repair keeps the work out. The reason's first words are part of the gate's protocol."""
    return bool(re.match(rf"(\S+ is \w+: )?{HELD}", obstacle.reason))


@contextlib.contextmanager
def private_socket(scheduler: str) -> Iterator[tuple[Path, socket.socket]]:
    """A bound socket and its path, on which only this user's tasks can reach their worker's supervisor."""
    # Not under TMPDIR, which may be shared between hosts, or too long for a socket.
    with (
        tempfile.TemporaryDirectory(prefix=f"nodevet-{scheduler}-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/guards.sock")
        yield Path(folder, "guards.sock"), listener


def peer_pid(writer: asyncio.StreamWriter) -> int:
    """The process at the other end of a connection to that socket."""
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


async def run_until_signal(work: Coroutine[Any, Any, int]) -> int:
    """Returns the work's exit status. SIGTERM, SIGINT or SIGHUP cancel it, so that it stops its worker, and give 0."""
    task = asyncio.create_task(work)

    def cancel() -> None:
        if not task.cancelling():  # a second signal would cut the stop short
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, cancel)
    await asyncio.wait([task])
    return 0 if task.cancelled() else task.result()
