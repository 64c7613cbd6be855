"""The Epilog's answer to a batch job that exits 75. Slurm's own `RequeueExit` would requeue it for ever."""

import re

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.schedulers.slurm import state
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.state import SlurmRun

AVOID_PREFIX = "nodevet-avoid="  # in a job's comment, before the nodes that its guard wants it to be kept off
AVOID_NOTE = re.compile(rf" ?{AVOID_PREFIX}([\w.,\[\]-]{{1,4096}})", re.ASCII)


async def requeue_below(controller: SlurmController, job: str, cap: int) -> SlurmRun | None:
    """Requeues the job, unless it has restarted `cap` times: then it is returned, for `decide_at_cap`."""
    run = await controller.find_run(job) if job.isdecimal() else None
    if not (run and run.requeueable and run.batch_host == controller.name):  # all its nodes run the Epilog
        return None
    if run.restarts >= cap:
        return run
    await _requeue(controller, run)
    return None


async def _requeue(controller: SlurmController, run: SlurmRun) -> None:
    await controller.requeue(run.id)
    # The job's user could exclude any node too, so the note needs no trust.
    if note := AVOID_NOTE.search(await controller.job_comment(run.id)):
        await controller.exclude_nodes(run.id, note[1])


async def decide_at_cap(controller: SlurmController, run: SlurmRun, *, node_is_bad: bool) -> str:
    """Requeues the job only from a bad node, which it can't come back to. Returns a sentence that says what it did."""
    if node_is_bad:
        await _requeue(controller, run)
        return f"requeued job {run.id}"
    why = f"job {run.id} exited {NODE_AT_FAULT} on a good node, and has been requeued {run.restarts} times"
    if not state.includes_code((await controller.config()).get("requeueexit", ""), NODE_AT_FAULT):
        return f"{why}, so it has failed"
    await controller.requeue(run.id, hold=True)
    return f"{why}, so it is held; RequeueExit would requeue it for ever"
