"""One worker's tasks: which may start, which are requeued, and when the worker has to stop."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from functools import partial

from nodevet.api.gate import NODE_AT_FAULT, Reply
from nodevet.jobs.answers import AT_FAULT
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import ASK_EVERY, is_hold
from nodevet.runtime.threads import in_thread
from nodevet.schedulers.hyperqueue.requeues import RequeueCount, job_of
from nodevet.schedulers.hyperqueue.worker import HqWorker

log = logging.getLogger(__name__)
SETTLE = 1.0  # seconds for the worker to see a task's exit; a stop that came first would requeue it


class WorkerTasks:
    """Answers the guards of a worker's tasks. A stop of the worker is HyperQueue's only way to requeue one."""

    def __init__(self, worker: HqWorker, gate: Gate, requeues: RequeueCount, grace: float) -> None:
        self.stop_reason: str | None = None  # once it is set, no task starts
        self._worker = worker
        self._gate = gate
        self._requeues = requeues
        self._grace = grace
        self._jobs: set[str] = set()
        self._running: dict[Job, int] = {}  # with the process id of its guard
        self._changed = asyncio.Event()
        self._hit = False  # by a fault of the node's own, and not a shared one
        self._deadline = math.inf
        self._settled = 0.0

    async def admit(self, task: Job, pid: int) -> Reply:
        """Whether the task may start. It has broken nothing yet, so its requeues don't count here."""
        task.requeues = self._requeues.count(task.id, task.requeues)
        self._jobs.add(job_of(task.id))
        await self._worker.wait_for_id()
        deadline = time.monotonic() + self._grace
        while not self.stop_reason:
            task.begin()
            obstacle = await in_thread(partial(self._gate.find_obstacle, task))
            if not (obstacle or self.stop_reason):
                self._running[task] = pid
                return Reply(0, "go")
            if held := bool(obstacle and is_hold(obstacle)):  # it ends no task, however long they take
                deadline = time.monotonic() + self._grace
            if obstacle and (not self._running or (not held and time.monotonic() >= deadline)):
                self.stop(obstacle.reason, deadline)
            if not self.stop_reason:  # it may clear before the others are done
                await asyncio.sleep(ASK_EVERY)
        return Reply(NODE_AT_FAULT, self.stop_reason)

    async def judge_failure(self, task: Job, status: int) -> Reply:
        blame = await in_thread(partial(self._gate.blame, task, status))
        if not blame.node_at_fault:
            return Reply(0, blame.sentence)
        if not task.may_requeue:
            log.warning("task %s has been requeued %d times, so its failure stands", task.id, task.requeues)
            return Reply(0, f"{blame.sentence}; but it has been requeued {task.requeues} times, so its status stands")
        log.info("task %s failed with status %d, and will be requeued", task.id, status)
        self.stop(blame.sentence)
        self._running.pop(task, None)
        return Reply(NODE_AT_FAULT, blame.sentence)

    async def record_success(self, task: Job) -> None:
        self.remove(task)
        await in_thread(partial(self._gate.record, task, 0))

    def remove(self, task: Job) -> None:
        if self._running.pop(task, None) is not None and self._is_waited_for(task):
            self._settled = time.monotonic() + SETTLE
        self._changed.set()

    def alarm(self, fault: str) -> None:
        """Stops the worker without waiting for its tasks."""
        self._hit = True
        self.stop(AT_FAULT + fault)

    def stop(self, reason: str, deadline: float = math.inf) -> None:
        """Admits no more tasks, and lets the running ones have until the deadline or the grace is over."""
        if not self.stop_reason:
            log.warning("%s; stopping the worker", reason)
            self._requeues.note_stop(self._jobs, (task.id for task in self._running))
            self.stop_reason = reason
            self._deadline = min(deadline, time.monotonic() + self._grace)
        self._changed.set()

    async def until_stop_is_due(self) -> None:
        while not self.stop_reason or any(map(self._is_waited_for, self._running)):
            self._changed.clear()
            try:
                async with asyncio.timeout(self._deadline - time.monotonic() if self.stop_reason else None):
                    await self._changed.wait()
            except TimeoutError:
                await asyncio.gather(
                    *(self._kill(task) for task in self._running if self._hit and not task.may_requeue)
                )
                break
        await asyncio.sleep(self._settled - time.monotonic())

    def _is_waited_for(self, task: Job) -> bool:
        # A stop requeues all that runs. That is no use after a shared fault, and would void a task's last chance.
        return not (self._hit and task.may_requeue)

    async def _kill(self, task: Job) -> None:
        hit = (await in_thread(partial(self._gate.blame, task))).node_at_fault
        with contextlib.suppress(OSError):
            if hit and (pid := self._running.get(task)) and (group := os.getpgid(pid)) != os.getpgrp():
                log.warning("task %s has been requeued %d times, and still runs; killing it", task.id, task.requeues)
                os.kill(pid if group == self._worker.pid else -group, signal.SIGKILL)
                self._settled = time.monotonic() + SETTLE
