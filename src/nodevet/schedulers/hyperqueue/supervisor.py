"""`hq worker`: runs a HyperQueue worker, and serves its tasks' guards."""

import asyncio
from dataclasses import dataclass, field

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.process import OWN_75
from nodevet.jobs.supervisor import WorkerSupervisor, private_socket
from nodevet.schedulers.hyperqueue.arguments import HqCommands
from nodevet.schedulers.hyperqueue.requeues import RequeueCount
from nodevet.schedulers.hyperqueue.server import serving
from nodevet.schedulers.hyperqueue.tasks import WorkerTasks
from nodevet.schedulers.hyperqueue.worker import HqWorker


@dataclass
class HqSupervisor(WorkerSupervisor):
    """The worker's wrapper. It ends a worker by a stop request, which unlike a signal costs its tasks no crash."""

    commands: HqCommands
    grace: float
    stop_timeout: float
    requeues: RequeueCount = field(default_factory=RequeueCount)

    async def run_worker(self) -> int | Obstacle:
        with private_socket("hq") as (path, listener):
            worker = HqWorker(self.commands, path, self.stop_timeout)
            tasks = WorkerTasks(worker, self.gate, self.requeues, self.grace)
            async with serving(listener, tasks, self.job), worker.started():
                ended, due = asyncio.create_task(worker.wait()), asyncio.create_task(tasks.until_stop_is_due())
                try:
                    with self.watching(self.job, tasks.alarm):
                        await asyncio.wait([ended, due], return_when=asyncio.FIRST_COMPLETED)
                    if tasks.stop_reason:
                        return Obstacle(tasks.stop_reason)
                    return OWN_75 if ended.result() == NODE_AT_FAULT else ended.result()
                except asyncio.CancelledError:
                    tasks.stop("told to end")
                    raise
                finally:
                    ended.cancel()
                    due.cancel()
