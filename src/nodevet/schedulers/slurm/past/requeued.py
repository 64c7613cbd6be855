"""Pieces together a run that Slurm has forgotten, from the events by which its nodes recorded its end."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from nodevet.jobs.past.question import RECORDING, RunQuestion
from nodevet.jobs.past.sources import NodeSources
from nodevet.model import Event
from nodevet.schedulers.slurm.past.records import PastJob
from nodevet.schedulers.slurm.past.runs import PastRun
from nodevet.schedulers.slurm.state import SlurmNode

COMPLETING = timedelta(minutes=10)  # Slurm dates a requeue when the last Epilog has ended, or has been given up


async def find_requeued_run(
    job: PastJob, question: RunQuestion, sources: NodeSources, nodes: Mapping[str, SlurmNode]
) -> PastRun:
    """The run before the last requeue, which `question.end` dates."""
    next_start = job.runs[-1].start if job.runs else None
    until = min(question.end + RECORDING, datetime.now(UTC))
    ends = await sources.find_ends(list(nodes), question, question.end - COMPLETING, until)
    last = _take_last_run([each for each in ends if not next_start or each[1].time < next_start], job.size)
    return PastRun(
        state="REQUEUED",
        status=max((event.status for event in last.values() if event.status), default=None),
        end=min((event.time for event in last.values()), default=question.end),
        nodes=tuple(node for node in nodes if node in last),
        missing=max(0, job.size - len(last)),
        numbers=question.ids,
    )


def _take_last_run(ends: Sequence[tuple[str, Event]], size: int) -> dict[str, Event]:
    """The events of the latest run, by node. A node that comes again, or one too many, belongs to an earlier run."""
    run: dict[str, Event] = {}
    for node, event in reversed(ends):
        if node in run and run[node].time - event.time < timedelta(seconds=2):
            continue  # a guard within a guard
        if node in run or len(run) >= size or ends[-1][1].time - event.time > RECORDING:
            break
        run[node] = event
    return run
