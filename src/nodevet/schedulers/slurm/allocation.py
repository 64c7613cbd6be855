"""Reaches the nodes of the allocation that we run in, through one step that lasts as long as the job's command.

A step that began only after a failure could not start at all if one node had died.
"""

import itertools
import threading
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from nodevet.jobs.nodes.interfaces import Alarm
from nodevet.jobs.nodes.messages import Answer, Question, Request
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.runtime.threads import start_thread
from nodevet.schedulers.slurm.guard_step import GuardEnded, GuardStep, Heard, Unreachable
from nodevet.schedulers.slurm.own_job import find_gpu_share

PINGS = 4  # that a node must miss in a row. Counting them, and not the time, allows for a job that was suspended
START_WITHIN = 300.0  # seconds; a node's Prolog may run first
ANSWER_WITHIN = 600.0  # seconds, for a node that answers pings
MAX_STEPS = 10


@dataclass
class _Node:
    step: GuardStep | None = None  # None while it waits for a new one
    heard: bool = False  # in this step
    missed: int = 0
    unreachable: bool = False
    trouble: str = ""  # why no guard can run there


class Allocation:
    """The `JobNodes` of a Slurm job. A guard that is killed is started again. Use it as a context manager."""

    def __init__(self, names: list[str], options: GuardOptions, silent_after: float) -> None:
        self.names = names
        self._gpus = find_gpu_share()
        self._options = replace(options, all_gpus=not self._gpus.complete)
        self._every = silent_after / PINGS
        self._nodes = {name: _Node() for name in names}
        self._steps: list[GuardStep] = []
        self._asked: dict[int, tuple[Question, dict[str, Answer]]] = {}
        self._ids = itertools.count(1)
        self._alarm: Alarm | None = None
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def __enter__(self) -> "Allocation":
        with self._changed:
            self._start_guards()
        start_thread(self._ping)
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed.set()
        for step in self._steps:
            step.close()

    def ask(self, question: Question) -> dict[str, Answer]:
        question, answers = replace(question, id=next(self._ids)), dict[str, Answer]()
        names = [question.to] if question.to else self.names
        waiting = list(names)

        def is_settled() -> bool:
            while waiting and (
                waiting[-1] in answers or self._nodes[waiting[-1]].trouble or self._is_silent(waiting[-1])
            ):
                waiting.pop()
            return not waiting

        with self._changed:
            self._asked[question.id] = question, answers
            self.tell(question)
            self._start_guards()
            self._changed.wait_for(is_settled, None if question.patient else ANSWER_WITHIN)
            del self._asked[question.id]
            for name in set(names) - answers.keys() - set(self.silent()):
                answers[name] = Answer(trouble=self._nodes[name].trouble or "no answer came through srun")
        return answers

    def tell(self, question: Question) -> None:
        with self._changed:
            for step in self._steps:
                step.send(question)

    def watch(self, alarm: Alarm | None) -> None:
        self._alarm = alarm
        self.tell(Question(Request.PING, watch=bool(alarm)))

    def silent(self) -> list[str]:
        with self._changed:
            silent = [name for name in self.names if self._is_silent(name)]
            # If no node is heard, the trouble is ours, or srun's.
            return (
                silent
                if len(silent) + sum(bool(node.trouble) for node in self._nodes.values()) < len(self.names)
                else []
            )

    def own_processes(self) -> set[int]:
        return {step.pid for step in self._steps}

    def _is_silent(self, name: str) -> bool:
        node = self._nodes[name]
        limit = PINGS if node.heard else max(PINGS, START_WITHIN / self._every)
        return node.unreachable or (node.missed > limit and not node.trouble)

    def _ping(self) -> None:
        while not self._closed.wait(self._every):
            with self._changed:
                for node in self._nodes.values():
                    node.missed += 1
                self._start_guards()
                self.tell(Question(Request.PING, watch=bool(self._alarm)))
                self._changed.notify_all()

    def _start_guards(self) -> None:
        """Starts one step for all the nodes that lack a guard."""
        nodes = {n: node for n, node in self._nodes.items() if not (node.step or node.trouble or node.unreachable)}
        if not nodes or self._closed.is_set():
            return
        try:
            if len(self._steps) >= MAX_STEPS:
                raise OSError(0, f"it has been run {MAX_STEPS} times")
            step = GuardStep(nodes, self._options, self._gpus.per_node)
        except OSError as error:
            for node in nodes.values():
                node.trouble = f"cannot run srun: {error.strerror}"
            return
        self._steps.append(step)
        self._nodes |= {name: _Node(step) for name in nodes}
        start_thread(partial(self._follow, step))
        for question in (Question(Request.PING, watch=bool(self._alarm)), *(each for each, _ in self._asked.values())):
            step.send(question)

    def _follow(self, step: GuardStep) -> None:
        aborted = False  # srun gives up all nodes if it can't reach one
        for event in step.events():
            with self._changed:
                node = self._nodes.get(event.node)
                if not node or node.step is not step:
                    continue
                match event:
                    case Heard(name, answer):
                        node.heard, node.missed = True, 0
                        self._take(name, answer)
                    case Unreachable():
                        node.unreachable = aborted = True
                    case GuardEnded(_, why):
                        self._lose_guard(node, "" if node.heard or aborted else why)
                self._changed.notify_all()
        with self._changed:
            for name, node in self._nodes.items():
                if node.step is step and not self._is_silent(name):
                    self._lose_guard(node, "" if node.heard or aborted else step.last_error or "srun has ended")
            if self._asked:
                self._start_guards()
            self._changed.notify_all()

    def _take(self, name: str, answer: Answer) -> None:
        if answer.id in self._asked:
            self._asked[answer.id][1][name] = answer
        if answer.alarm and self._alarm:
            start_thread(partial(self._alarm, name, answer.alarm))

    @staticmethod
    def _lose_guard(node: _Node, trouble: str) -> None:
        node.step, node.missed, node.trouble = None, 0, trouble
