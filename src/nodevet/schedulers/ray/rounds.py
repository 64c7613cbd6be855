"""Says whose fault each task's failure was, with one round of checks for all that failed together."""

import asyncio
from collections.abc import Sequence
from functools import partial

from nodevet.api.job_gpus import JobGpus
from nodevet.jobs.answers import Attribution
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import is_hold
from nodevet.runtime.threads import in_thread


class SharedRounds:
    """A round serves the tasks that failed before it began, so a task waits for at most one other round."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._turn = asyncio.Lock()
        self._next: tuple[list[Job], asyncio.Task[dict[Job, Attribution]]] | None = None

    async def blame(self, task: Job) -> Attribution:
        if not self._next:
            tasks: list[Job] = []
            self._next = tasks, asyncio.create_task(self._run_round(tasks))
        tasks, answers = self._next
        tasks.append(task)
        return (await asyncio.shield(answers))[task]

    async def _run_round(self, tasks: list[Job]) -> dict[Job, Attribution]:
        async with self._turn:
            self._next = None
            return await in_thread(partial(self._blame_all, tasks))

    def _blame_all(self, tasks: Sequence[Job]) -> dict[Job, Attribution]:
        if not tasks:
            return {}
        blame = self._gate.blame(_span(tasks))
        if not blame.node_at_fault or len(tasks) == 1:
            return dict.fromkeys(tasks, blame)
        # The fault may be another GPU's, or have ended before a task began. One that still stands needs no new round.
        obstacles = {task: self._gate.find_obstacle(task, starts=False) for task in tasks}
        if hit := {task: blame for task, obstacle in obstacles.items() if obstacle and not is_hold(obstacle)}:
            return hit | self._blame_all([task for task in tasks if task not in hit])
        by_age, half = sorted(tasks, key=lambda task: task.began), len(tasks) // 2
        return self._blame_all(by_age[:half]) | self._blame_all(by_age[half:])


def _span(tasks: Sequence[Job]) -> Job:
    """One job that began with the first of the tasks, and has the GPUs of them all."""

    def union(lists: list[list[str] | None]) -> list[str] | None:
        return None if None in lists else [*dict.fromkeys(name for names in lists for name in names or ())]

    job = Job(gpus=JobGpus(union([t.gpus.visible for t in tasks]), union([t.gpus.on_node for t in tasks])))
    job.began = min(task.began for task in tasks)
    return job
