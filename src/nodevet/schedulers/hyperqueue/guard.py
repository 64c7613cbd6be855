"""`hq guard`: asks the worker's wrapper before a task, and again if it fails.

HyperQueue takes any exit as the task's result, even from a worker that it is stopping, and requeues only what the stop
itself ends. So a guard on a bad node waits to be killed.

It speaks the gate's protocol, but keeps its one connection, by which the wrapper knows that the task still runs.
"""

import time

from nodevet.api import gate
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.command import JobProcess, say
from nodevet.jobs.environment import gpu_words, requeues, variable

SOCKET_VARIABLE = "NODEVET_HQ_SOCKET"
ORPHANED = 120.0  # seconds; the watchdog of a dead wrapper has ended the worker long before


class Wrapper:
    def __init__(self, path: str) -> None:
        """Raises `OSError` if this task has none."""
        try:
            self._connection = gate.connect(path, None)
        except (ConnectionRefusedError, BlockingIOError):
            self._dead = True
        else:
            self._dead = False

    def tell(self, *words: str) -> None:
        try:
            if not self._dead:
                self._connection.sendall(gate.request([*words]))
        except OSError:
            self._dead = True

    def ask(self, *words: str) -> tuple[int, str]:
        self.tell(*words)
        reply = b""
        while not (self._dead or reply.endswith(b"\n")):
            try:
                chunk = self._connection.recv(4096)
            except OSError:
                chunk = b""
            reply, self._dead = reply + chunk, not chunk
        status, _, sentence = reply.partition(b" ")
        if self._dead or not status.isdigit():
            return NODE_AT_FAULT, "the worker's wrapper has died"
        return int(status), sentence[:-1].decode(errors="replace")

    def hold(self, why: str) -> int:
        """Returns only to a guard that has outlived its worker."""
        say(f"{why}; waiting for the worker to stop, so that the task is requeued")
        self.ask("wait")
        if self._dead:
            time.sleep(ORPHANED)
        return NODE_AT_FAULT


def run(argv: list[str], max_requeues: str = "", strict: bool = False) -> int:
    path = variable(SOCKET_VARIABLE)
    try:
        wrapper = Wrapper(path) if path else None
    except OSError:
        wrapper = None
    if not wrapper:
        why = f"cannot reach the worker's wrapper at {path}" if path else "no `nodevet hq worker` started this worker"
        say(f"{why}; {'the task was not started' if strict else 'running the task unguarded'}")
        return 2 if strict else JobProcess(argv).wait()

    job = f"job={variable('HQ_JOB_ID') or '?'}.{variable('HQ_TASK_ID') or '?'}"
    limit = max_requeues and f"max_requeues={max_requeues}"
    refused, why = wrapper.ask("gate", job, f"requeues={requeues()}", limit, *gpu_words())
    if refused:
        return wrapper.hold(f"the task was not started: {why}")
    command = JobProcess(argv)
    status = command.wait()
    if command.interrupted:
        return status
    if not status:
        wrapper.tell("job", "status=0")
        return 0
    requeue, why = wrapper.ask("blame", f"status={status}")
    if requeue:
        return wrapper.hold(f"the task failed with status {status}; {why}")
    say(f"the task failed with status {status}; {why}")
    return status
