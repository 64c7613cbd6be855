"""Watches the node while a job runs, for a fault that the job should be taken away from."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from nodevet.api.gate import NODE_AT_FAULT, ask_first
from nodevet.jobs.answers import AT_FAULT, CONFIRM_AFTER
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.runtime.threads import start_thread

RECONNECT = 1.0
LONG_POLL = 300.0  # seconds for which a thread may outlast its watch


@contextlib.contextmanager
def watching(gate: Gate, job: Job, every: float, alarm: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile, calls `alarm` from another thread with each fault that hits the job and won't let it finish.

    The agent tells of its faults at once. The fallback's checks run `every` so many seconds, and must fail twice.
    """
    over, new_failure = threading.Event(), gate.fallback.new_failure

    def follow_agent() -> None:
        while not over.is_set():
            reply = ask_first(gate.sockets, ["wait", *job.gpus.words()], LONG_POLL)
            if reply and reply.status == NODE_AT_FAULT and not over.is_set():
                alarm(reply.sentence.removeprefix(AT_FAULT))
                return
            over.wait(RECONNECT)

    def poll() -> None:
        while True:
            if new_failure.wait(every):  # whichever round found it
                new_failure.clear()
                over.wait(CONFIRM_AFTER)
            if over.is_set():
                return
            assessment = gate.assess(gate.ask(["ping"]), fresh=True)
            faults = assessment.confirmed().faults(job.gpus) if assessment else []
            if (fault := next((fault for fault in faults if not fault.lets_jobs_finish), None)) and not over.is_set():
                alarm(f"{fault.check}: {fault.message}")

    try:
        start_thread(follow_agent)
        start_thread(poll)
        yield
    finally:
        over.set()
        new_failure.set()
