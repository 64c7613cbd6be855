"""`nodevet run`: keeps a job off a bad node, and says whose fault it was when the job fails."""

import posix

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.gate import Gate, say
from nodevet.jobs.job import Job
from nodevet.jobs.process import OWN_75, JobProcess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from nodevet.jobs.answers import Obstacle
    from nodevet.jobs.nodes.job_gate import WholeJobGate
    from nodevet.jobs.nodes.watcher import JobWatcher

INTERRUPTED = 130


def run_guarded(
    argv: list[str],
    job: Job,
    gate: "Gate | WholeJobGate",
    watcher: "JobWatcher | None" = None,
    preflight: "Callable[[], Obstacle | None] | None" = None,
) -> int:
    """Runs the job's command if the gate and then the preflight allow it, and returns the guard's exit status."""
    if obstacle := gate.find_obstacle(job) or (preflight and preflight()):
        say(f"the job was not started: {obstacle.reason}")
        return NODE_AT_FAULT
    process = JobProcess(argv)
    started = bool(process.pid)
    status = watcher.wait(process) if watcher and started else process.wait()
    ending = watcher.ending if watcher else None
    own = OWN_75 if status == NODE_AT_FAULT else status
    if not ending and (not status or process.interrupted):
        if not process.interrupted:
            gate.record(job, status)
        elif status == INTERRUPTED:  # a shell stops its script only if we die of the same signal
            posix.kill(posix.getpid(), status - 128)
        return own

    blame = gate.blame(job, status)
    if ending:
        how, why, own = "was ended", ending.explain(blame), ending.status or own or 1
    else:
        how, why = f"failed with status {status}" if started else "could not start", blame.sentence
    if not (blame.node_at_fault or (ending and ending.nodes)):
        say(f"the job {how}{f', given as {own}' if status == NODE_AT_FAULT else ''}; {why}")
        return own
    if not job.may_requeue:
        say(f"the job {how}; {why}; but it has been requeued {job.requeues} times, so its status stands")
        return own or 1
    say(f"the job {how}; {why}")
    return NODE_AT_FAULT
