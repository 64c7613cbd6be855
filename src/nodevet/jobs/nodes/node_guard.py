"""One node's part in guarding a job."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.nodes.interfaces import Alarm
from nodevet.jobs.nodes.messages import Answer, Question, Request, RunMark
from nodevet.jobs.watch import watching

if TYPE_CHECKING:
    from nodevet.jobs.nodes.activity import ActivityMeter


class NodeGuard:
    """Answers for this node, through its `Gate`."""

    def __init__(self, name: str, gate: Gate, job: Job, every: float, mark: RunMark) -> None:
        self.name = name
        self._gate = gate
        self._job = job
        self._every = every
        self._mark = mark
        self._is_culprit = False
        self._watch: contextlib.ExitStack | None = None
        self._lock = threading.Lock()

    def watch(self, alarm: Callable[[str], object] | None) -> None:
        """Starts watching for faults, unless it does already. None stops it."""
        with self._lock:
            if alarm and not self._watch:
                self._watch = contextlib.ExitStack()
                self._watch.enter_context(watching(self._gate, self._job, self._every, alarm))
            elif self._watch and not alarm:
                self._watch.close()
                self._watch = None

    def answer(self, question: Question) -> Answer:
        """Blocks while checks run. Raises `BadInput` if a user's script can't be started."""
        gate, job = self._gate, self._job
        # We may have been started in mid-job, in place of a guard that was killed.
        job.began = min(job.began, time.clock_gettime(time.CLOCK_BOOTTIME) - question.age)
        match question.request:
            case Request.GATE:
                obstacle = gate.find_obstacle(job)
                return Answer(reason=obstacle.reason if obstacle else "")
            case Request.BLAME:
                blame = gate.blame(job)
                self._is_culprit = blame.culprit in ("node", "shared")
                return Answer(reason=blame.reason, culprit=blame.culprit, at_fault=blame.node_at_fault)
            case Request.RECORD if self._is_culprit or question.job_at_fault:
                gate.record_blame(job, question.status)
            case Request.RECORD:  # left to itself, a healthy node would blame the job for another node's fault
                gate.record(job, question.status)
            case Request.SAMPLE:
                return Answer(activity=self._meter.sample())
            case Request.RAS:
                from nodevet.host import nccl_ras

                return Answer(ras=nccl_ras.read_status(self._meter.processes.find()))
            case Request.TERMINATE | Request.KILL:
                number = signal.SIGKILL if question.request is Request.KILL else signal.SIGTERM
                self._meter.processes.send_signal(number)
        return Answer()

    @cached_property
    def _meter(self) -> "ActivityMeter":
        from nodevet.jobs.nodes.activity import ActivityMeter  # most jobs never need it, nor its memory

        return ActivityMeter.of_steps(self.name, self._mark)


class ThisNode:
    """The `JobNodes` of a job that is guarded only where its command runs."""

    def __init__(self, guard: NodeGuard) -> None:
        self.names = [guard.name]
        self._guard = guard

    def ask(self, question: Question) -> dict[str, Answer]:
        return {self._guard.name: self._guard.answer(question)}

    def tell(self, question: Question) -> None:
        self._guard.answer(question)

    def watch(self, alarm: Alarm | None) -> None:
        self._guard.watch((lambda fault: alarm(self._guard.name, fault)) if alarm else None)

    def silent(self) -> list[str]:
        return []

    def own_processes(self) -> set[int]:
        return set()
