"""The program that a `GuardStep` runs on each node. It answers questions until its input ends."""

import json
import os
import signal
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from nodevet.api.gate import for_this_node
from nodevet.api.job_gpus import JobGpus
from nodevet.errors import BadInput, NodevetError
from nodevet.jobs.job import Job
from nodevet.jobs.nodes.messages import Answer, Question, Request
from nodevet.jobs.nodes.node_guard import NodeGuard
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.model import one_line
from nodevet.runtime.threads import start_thread

if TYPE_CHECKING:
    from nodevet.jobs.testing.node_tester import NodeTester

PREFIX, MORE, LAST = b"NODEVET", b"+", b"."
PIECE = 700  # bytes; srun mixes the nodes' lines if they are over 1024
# Slurm sends a job's warnings to all its steps, ours too.
_WARNINGS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


class _Responder:
    def __init__(self, options: GuardOptions) -> None:
        self._name = for_this_node("%n")
        self._warnings: list[str] = []
        self._writing = threading.Lock()
        self._guard: NodeGuard | None = None
        self._tester: NodeTester | None = None
        self._config = options.config
        self._mistake = ""
        job = Job.from_environment(options.gpus)
        if options.all_gpus and options.gpus is None:
            job.gpus = JobGpus()
        try:
            gate = options.make_gate(self._warnings.append)
            self._guard = NodeGuard(self._name, gate, job, options.every, options.mark)
        except BadInput as error:
            self._mistake = one_line(str(error))

    def take(self, question: Question) -> None:
        """A ping is answered at once, even while checks hang. The last questions are done before the input's end."""
        if question.to not in ("", self._name):
            return
        if question.request is Request.PING and self._guard:
            self._guard.watch((lambda fault: self._send(Answer(alarm=fault))) if question.watch else None)
        if question.request in (Request.PING, Request.RECORD):
            self._answer(question)
        else:
            start_thread(partial(self._answer, question))

    def _answer(self, question: Question) -> None:
        try:
            if question.request is Request.TEST:
                answer = self._test(question.order)
            else:
                answer = self._guard.answer(question) if self._guard else Answer(bad_input=self._mistake)
        except BadInput as error:
            answer = Answer(bad_input=one_line(str(error)))
        except (NodevetError, OSError) as error:
            answer = Answer(trouble=one_line(str(error)))
        warnings = tuple(map(one_line, self._warnings)) if question.request is Request.GATE else ()
        self._send(replace(answer, id=question.id, warnings=warnings))

    def _test(self, order: msgspec.Raw) -> Answer:
        from nodevet.jobs.testing.node_tester import NodeTester

        self._tester = self._tester or NodeTester(self._name, self._config)
        try:
            return Answer(reply=self._tester.answer(order))
        except NodevetError:
            raise
        except Exception as error:  # the other nodes would wait for this answer for ever
            return Answer(trouble=one_line(f"the test broke: {type(error).__name__}: {error}"))

    def close(self) -> None:
        if self._tester:
            self._tester.close()

    def _send(self, answer: Answer) -> None:
        data = msgspec.json.encode(answer)
        with self._writing:
            for at in range(0, len(data), PIECE):
                more = MORE if at + PIECE < len(data) else LAST
                os.write(1, b" ".join((PREFIX, self._name.encode(), more, data[at : at + PIECE])) + b"\n")


def main() -> None:
    for number in _WARNINGS:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which a user's scripts would inherit
    responder = _Responder(msgspec.convert(json.loads(sys.argv[1]), GuardOptions))
    for line in sys.stdin.buffer:
        responder.take(msgspec.json.decode(line, type=Question))
    responder.close()


if __name__ == "__main__":
    main()
