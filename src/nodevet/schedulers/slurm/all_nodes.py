"""`nodevet test --all-nodes`: tests the Slurm allocation that we run in."""

import os
from collections.abc import Callable, Sequence

from nodevet.errors import BadInput, NoAnswer
from nodevet.jobs.nodes.interfaces import summarize
from nodevet.jobs.nodes.messages import Question, Request, RunMark
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.jobs.testing.whole import AllocationTest
from nodevet.model import ActiveTestProgress, ActiveTestReport
from nodevet.schedulers.slurm.allocation import Allocation
from nodevet.schedulers.slurm.leaves import find_leaves
from nodevet.schedulers.slurm.own_job import node_names

SILENT_AFTER = 60.0  # seconds; the tests load every CPU


def run_allocation_test(
    config: str | None, names: Sequence[str], seconds: float, on_progress: Callable[[ActiveTestProgress], object]
) -> ActiveTestReport:
    """Raises `BadInput` outside an allocation, and `NoAnswer` if no node can be reached."""
    get = os.environ.get
    if not (get("SLURM_JOB_ID") and (nodes := node_names(get("SLURM_JOB_NODELIST", "")))):
        raise BadInput(
            "--all-nodes needs a Slurm allocation, as in `salloc -N 4 nodevet test --all-nodes`;"
            " to test nodes through the hub, use `nodevet fleet test`"
        )
    if get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise BadInput("--all-nodes starts its own step on every node; run it once, and not under srun")
    with Allocation(nodes, GuardOptions(mark=RunMark.new(), config=config), SILENT_AFTER) as allocation:
        answers = allocation.ask(Question(Request.PING))
        if all(answer.trouble for answer in answers.values()):
            raise NoAnswer(f"cannot reach {summarize({node: answer.trouble for node, answer in answers.items()})}")
        return AllocationTest(allocation, find_leaves(nodes), names, on_progress=on_progress).run(seconds)
