"""`hq guard`: asks the worker's wrapper before a task, and again if it fails.

HyperQueue takes any exit as the task's result, even from a worker that it is stopping, and requeues only what the stop
itself ends. So a guard on a bad node waits to be killed.

It speaks the gate's protocol, but keeps its one connection, by which the wrapper knows that the task still runs.
"""

import time

from nodevet.api.gate import NODE_AT_FAULT, GateConnection, Reply
from nodevet.jobs.gate import say
from nodevet.jobs.job import Job, environment
from nodevet.jobs.process import JobProcess

SOCKET_VARIABLE = "NODEVET_HQ_SOCKET"
ORPHANED = 120.0  # seconds; the watchdog of a dead wrapper has ended the worker long before


class WrapperConnection:
    """A guard's connection to its worker's wrapper, which may die at any time. Raises `OSError` if there is none."""

    def __init__(self, path: str) -> None:
        try:
            self._connection: GateConnection | None = GateConnection(path, None)
        except (ConnectionRefusedError, BlockingIOError):
            self._connection = None

    def report_success(self) -> None:
        try:
            if self._connection:
                self._connection.send(["job", "status=0"])
        except OSError:
            pass

    def ask(self, *words: str) -> Reply:
        if self._connection and (reply := self._connection.ask([*words])).answered:
            return reply
        self._connection = None
        return Reply(NODE_AT_FAULT, "the worker's wrapper has died", answered=False)

    def wait_for_stop(self, why: str) -> int:
        """Waits to be killed with the worker. It returns only to a guard that has outlived it."""
        say(f"{why}; waiting for the worker to stop, so that the task is requeued")
        if not self.ask("wait").answered:
            time.sleep(ORPHANED)
        return NODE_AT_FAULT


def run(argv: list[str], max_requeues: str = "", strict: bool = False) -> int:
    variables = environment()
    path = variables.get(SOCKET_VARIABLE)
    try:
        wrapper = WrapperConnection(path) if path else None
    except OSError:
        wrapper = None
    if not wrapper:
        why = f"cannot reach the worker's wrapper at {path}" if path else "no `nodevet hq worker` started this worker"
        say(f"{why}; {'the task was not started' if strict else 'running the task unguarded'}")
        return 2 if strict else JobProcess(argv).wait()

    task, id = Job.from_environment(), f"{variables.get('HQ_JOB_ID') or '?'}.{variables.get('HQ_TASK_ID') or '?'}"
    limit = max_requeues and f"max_requeues={max_requeues}"
    if (reply := wrapper.ask("gate", f"job={id}", f"requeues={task.requeues}", limit, *task.gpus.words())).status:
        return wrapper.wait_for_stop(f"the task was not started: {reply.sentence}")
    process = JobProcess(argv)
    status = process.wait()
    if process.interrupted:
        return status
    if not status:
        wrapper.report_success()
        return 0
    if (reply := wrapper.ask("blame", f"status={status}")).status:
        return wrapper.wait_for_stop(f"the task failed with status {status}; {reply.sentence}")
    say(f"the task failed with status {status}; {reply.sentence}")
    return status
