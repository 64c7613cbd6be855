"""One worker's time on the node: which tasks may start, which are requeued, and when the worker has to go."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from dataclasses import dataclass, field

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.health import Health
from nodevet.jobs.run import Moment
from nodevet.schedulers.hyperqueue.tally import RequeueCount, job_of
from nodevet.schedulers.hyperqueue.worker import HqWorker

log = logging.getLogger(__name__)
LOOK_AGAIN = 1.0
SETTLE = 1.0  # for the worker to see a task's exit; a stop that came first would requeue it
Answer = tuple[int, str]


@dataclass(eq=False)
class Task:
    name: str
    pid: int
    gpus: list[str]
    requeues: int
    max_requeues: int
    since: Moment = field(default_factory=Moment)

    @property
    def last_chance(self) -> bool:
        """It may be what breaks the nodes, and is not to be requeued again."""
        return self.requeues >= self.max_requeues

    def outcome(self, status: int) -> list[str]:
        return [f"job={self.name}", f"status={status}"]


class Shift:
    def __init__(self, worker: HqWorker, health: Health, tally: RequeueCount, grace: float) -> None:
        self.reason = ""  # why the worker has to go; once set, no task starts
        self._worker, self._health, self._tally, self._grace = worker, health, tally, grace
        self._jobs: set[str] = set()
        self._running: set[Task] = set()
        self._changed = asyncio.Event()
        self._hit = False  # by a fault of the node's own, and not a shared one
        self._deadline, self._settled = math.inf, 0.0

    async def admit(self, task: Task) -> Answer:
        """A task that has not started has broken nothing, so here its requeues don't count."""
        task.requeues = self._tally.count(task.name, task.requeues)
        self._jobs.add(job_of(task.name))
        await self._worker.named()
        deadline = time.monotonic() + self._grace
        while not self.reason:
            task.since = Moment()  # before the look, so that no fault can slip in between
            obstacle = await self._health.obstacle(task.gpus)
            if not (obstacle or self.reason):
                self._running.add(task)
                return 0, "go"
            if obstacle and (not self._running or time.monotonic() >= deadline):
                self.close(obstacle, deadline)
            if not self.reason:  # it may clear before the others are done
                await asyncio.sleep(LOOK_AGAIN)
        return NODE_AT_FAULT, self.reason

    async def judge(self, task: Task, status: int) -> Answer:
        at_fault, why = await self._health.blame(task.since, task.gpus, task.outcome(status))
        if not at_fault:
            return 0, why
        if task.last_chance:
            log.warning("task %s has been requeued %d times, so its failure stands", task.name, task.requeues)
            return 0, f"{why}; but it has been requeued {task.requeues} times, so its status stands"
        log.info("task %s failed with status %d, and will be requeued", task.name, status)
        self.close(why)  # HyperQueue has no other way to requeue it
        self._running.discard(task)
        return NODE_AT_FAULT, why

    async def succeed(self, task: Task) -> None:
        self.leave(task)
        await self._health.note(task.outcome(0))

    def leave(self, task: Task) -> None:
        if task in self._running and self._is_waited_for(task):
            self._settled = time.monotonic() + SETTLE
        self._running.discard(task)
        self._changed.set()

    def alarm(self, reason: str) -> None:
        self._hit = True
        self.close(reason)

    def close(self, reason: str, deadline: float = math.inf) -> None:
        if not self.reason:
            log.warning("%s; stopping the worker", reason)
            self._tally.note_stop(self._jobs, (task.name for task in self._running))
            self.reason, self._deadline = reason, min(deadline, time.monotonic() + self._grace)
        self._changed.set()

    async def until_stop_is_due(self) -> None:
        while not self.reason or any(map(self._is_waited_for, self._running)):
            self._changed.clear()
            try:
                async with asyncio.timeout(self._deadline - time.monotonic() if self.reason else None):
                    await self._changed.wait()
            except TimeoutError:
                await asyncio.gather(*(self._fail(task) for task in self._running if task.last_chance and self._hit))
                break
        await asyncio.sleep(self._settled - time.monotonic())

    def _is_waited_for(self, task: Task) -> bool:
        """A stop requeues all that runs. That is no use after a shared fault, and would void a task's last chance."""
        return task.last_chance or not self._hit

    async def _fail(self, task: Task) -> None:
        hit, _ = await self._health.blame(task.since, task.gpus, [])
        with contextlib.suppress(OSError):
            if hit and task in self._running and (group := os.getpgid(task.pid)) != os.getpgrp():
                log.warning("task %s has been requeued %d times, and still runs; killing it", task.name, task.requeues)
                os.kill(task.pid if group == self._worker.pid else -group, signal.SIGKILL)
                self._settled = time.monotonic() + SETTLE
