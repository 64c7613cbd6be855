"""`nodevet run` for all the nodes of a Slurm allocation."""

import os
from collections.abc import Callable, Collection

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.gate import say
from nodevet.jobs.job import Job
from nodevet.jobs.nodes.interfaces import JobNodes, summarize
from nodevet.jobs.nodes.job_gate import WholeJobGate
from nodevet.jobs.nodes.messages import Question, Request
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.jobs.nodes.watcher import JobWatcher
from nodevet.jobs.run import run_guarded
from nodevet.schedulers.slurm import avoidance
from nodevet.schedulers.slurm.allocation import Allocation
from nodevet.schedulers.slurm.own_job import node_names
from nodevet.schedulers.slurm.state import SlurmError


def run_on_all_nodes(
    argv: list[str],
    job: Job,
    options: GuardOptions,
    make_watcher: Callable[[JobNodes], JobWatcher],
    *,
    silent_after: float,
    requeue: bool,
    preflight: bool,
) -> int | None:
    """Returns the guard's exit status, or None if no node can be reached, and the command has not been run."""
    names = node_names(os.environ.get("SLURM_JOB_NODELIST", ""))
    if not (names and job.id):
        raise BadInput("--all-nodes and --requeue need a Slurm allocation, but SLURM_JOB_NODELIST names no node")
    if "SLURM_HET_SIZE" in os.environ:
        say(f"of a heterogeneous job, only the first component is guarded: {fold(names)}")
    if job.requeues and _leave_noted_nodes(job, names):
        return NODE_AT_FAULT
    with Allocation(names, options, silent_after) as nodes:
        answers = nodes.ask(Question(Request.PING))
        if all(answer.trouble for answer in answers.values()):
            say(f"cannot reach {summarize({n: a.trouble for n, a in answers.items()})}; guarding only this node")
            return None
        gate, watcher = WholeJobGate(nodes), make_watcher(nodes)
        status = run_guarded(argv, job, gate, watcher, (lambda: _preflight(nodes, gate)) if preflight else None)
    if status == NODE_AT_FAULT:
        accused = gate.accused or (watcher.ending.nodes if watcher.ending else [])
        _prepare_next_run(accused, requeue=requeue and job.may_requeue)
    return status


def _preflight(nodes: JobNodes, gate: WholeJobGate) -> Obstacle | None:
    from nodevet.jobs.testing.preflight import preflight_all
    from nodevet.schedulers.slurm.leaves import find_leaves

    return preflight_all(nodes, find_leaves(nodes.names), gate)


def _prepare_next_run(accused: Collection[str], *, requeue: bool) -> None:
    try:
        if not (accused or requeue):
            return
        if not (job := avoidance.find_own_job()):
            if requeue:
                say("the job was not requeued: it is no batch job, or has --no-requeue")
            return
        if nodes := avoidance.choose(job, accused):
            avoidance.note(job, nodes)
            say(f"if the job is requeued, it will avoid {fold(nodes)}")
        if requeue:
            avoidance.requeue(job, nodes)
    except SlurmError as error:
        say(f"cannot prepare the job's next run: {error}")


def _leave_noted_nodes(ours: Job, names: list[str]) -> bool:
    """Requeues the job if its last run wanted to avoid one of these nodes, and nobody has seen to that."""
    try:
        if not ((job := avoidance.find_own_job()) and job.noted):
            return False
        if ours.may_requeue and (nodes := avoidance.choose(job, [name for name in names if name in job.noted])):
            say(f"the job was not started: its last run accused {fold(nodes)}, so it is requeued without that")
            avoidance.requeue(job, nodes)
            return True
        avoidance.note(job, ())
    except SlurmError as error:
        say(f"cannot tell which nodes the job should avoid: {error}; going on all the same")
    return False
