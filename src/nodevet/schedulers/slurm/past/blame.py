"""Finds the run of a job that failed, asks its nodes, and says whose fault it was."""

import asyncio

from msgspec.structs import replace

from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.jobs.output import OutputBlame
from nodevet.jobs.past.output_file import blame_file
from nodevet.jobs.past.question import AnswerSource, NodeAnswer, RunQuestion
from nodevet.jobs.past.sources import NodeSources
from nodevet.model import Culprit
from nodevet.schedulers.slurm.past.node_states import add_node_states
from nodevet.schedulers.slurm.past.records import PastJob, SlurmRecords, find_gpus
from nodevet.schedulers.slurm.past.requeued import find_requeued_run
from nodevet.schedulers.slurm.past.result import JobBlame, decide, describe_ending
from nodevet.schedulers.slurm.past.runs import ENDED_BY_OTHERS, PastRun
from nodevet.schedulers.slurm.past.through_srun import SrunAsker
from nodevet.schedulers.slurm.state import SlurmNode


async def blame_job(
    job: PastJob, records: SlurmRecords, sources: NodeSources, srun: SrunAsker | None, number: int | None = None
) -> JobBlame:
    """The answer for the job's last run that failed, or for the run with this number, counted from 1."""
    runs = list(job.runs)
    if job.requeued and not any(run.end and run.start and run.start <= job.requeued for run in runs):
        last_requeue = RunQuestion(ids=job.ids, uid=job.uid, start=None, end=job.requeued)
        runs.insert(0, await find_requeued_run(job, last_requeue, sources, await records.find_nodes()))
    blank = JobBlame(
        node="",
        culprit=Culprit.UNKNOWN,
        reason="",
        job=job.id,
        state=job.state,
        runs=tuple(runs),
        other_failures=job.other_failures,
    )
    run = _choose_run(job.id, runs, number)
    if not (run and run.end and run.has_failed):
        ending = describe_ending(run or PastRun(state=job.state))
        which = f"run {number} of " if number else ""
        return replace(blank, reason=f"{which}job {job.id} {ending}, so there is no failure to blame")
    nodes = await records.find_nodes("" if run.missing else hosts.fold(run.nodes))
    # A later run has its own GPUs, and by default writes over the output.
    is_last = bool(job.runs) and run == job.runs[-1]
    gpus = find_gpus(job, nodes) if is_last else {}
    question = RunQuestion(ids=job.ids, uid=job.uid, start=run.start, end=run.end, gpus=gpus)
    paths = await records.find_outputs(job) if is_last or not job.runs else []
    answers, output = await asyncio.gather(
        _ask_nodes(job, run, question, nodes, sources, srun), _read_output(job, run, paths, sources.agents.timeout)
    )
    return decide(replace(blank, run=run), add_node_states(answers, run, nodes), output)


def _choose_run(id: str, runs: list[PastRun], number: int | None) -> PastRun | None:
    if number:
        if number > len(runs):
            raise BadInput(f"there is no run {number}: only {len(runs)} of job {id} can be found")
        return runs[number - 1]
    failed = [run for run in reversed(runs) if run.has_failed]
    return max(failed, key=lambda run: run.state not in ENDED_BY_OTHERS, default=None)


async def _ask_nodes(
    job: PastJob,
    run: PastRun,
    question: RunQuestion,
    nodes: dict[str, SlurmNode],
    sources: NodeSources,
    srun: SrunAsker | None,
) -> dict[str, NodeAnswer]:
    answers = await sources.ask(run.nodes, question) if run.nodes else {}
    # A step costs each node a Prolog and an Epilog, so it is the last resort.
    left = [name for name, answer in answers.items() if answer.source is AnswerSource.NONE and not answer.suspect]
    return answers | (await srun.ask(left, question, nodes, job.partition) if srun else {})


async def _read_output(job: PastJob, run: PastRun, paths: list[str], timeout: float) -> OutputBlame | None:
    if not run.nodes:
        return None
    found = filter(None, await asyncio.gather(*(blame_file(path, job.uid, run.nodes, timeout) for path in paths)))
    return max(found, key=lambda each: (each.culprit is not Culprit.UNKNOWN, bool(each.suspects)), default=None)
