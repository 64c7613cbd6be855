"""The gate of a job on several nodes: it asks them all, and makes one answer of theirs."""

import time
from collections.abc import Callable

from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.jobs.answers import Attribution, Obstacle
from nodevet.jobs.gate import say
from nodevet.jobs.job import Job
from nodevet.jobs.nodes.interfaces import JobNodes, summarize
from nodevet.jobs.nodes.messages import Answer, Question, Request

SILENT = "it does not answer"


class JobAttribution(Attribution):
    """Whose fault a failure was, where the `reason` names the nodes and is the whole sentence."""

    @property
    def sentence(self) -> str:
        return self.reason


class WholeJobGate:
    """Has the methods of `Gate` that a guard needs."""

    def __init__(self, nodes: JobNodes, log: Callable[[str], object] = say) -> None:
        self.accused: list[str] = []  # the nodes that the job's next run should avoid
        self._nodes = nodes
        self._log = log

    def find_obstacle(self, job: Job) -> Obstacle | None:
        """Why the job may not start. Raises `BadInput` if a node finds a mistake in the guard's options."""
        answers = self._nodes.ask(Question(Request.GATE))
        if mistakes := {node: answer.bad_input for node, answer in answers.items() if answer.bad_input}:
            raise BadInput(summarize(mistakes))
        obstacles = {node: answer.reason for node, answer in answers.items() if answer.reason}
        obstacles |= dict.fromkeys(self._missing(answers), SILENT)
        if obstacles:
            self.accused = sorted(obstacles)
            return Obstacle(summarize(obstacles))
        if warnings := {node: "; ".join(answer.warnings) for node, answer in answers.items() if answer.warnings}:
            self._log(summarize(warnings))
        if troubles := {node: answer.trouble for node, answer in answers.items() if answer.trouble}:
            self._log(f"cannot guard {summarize(troubles)}; going on all the same")
        return None

    def blame(self, job: Job, status: int) -> Attribution:
        """Whether a fault has overlapped the job on any node. The outcome goes into each node's history."""
        answers = self._nodes.ask(Question(Request.BLAME, age=_age(job)))
        blame = self._combine(answers)
        self._nodes.ask(Question(Request.RECORD, age=_age(job), status=status, job_at_fault=blame.culprit == "job"))
        return blame

    def record(self, job: Job, status: int) -> None:
        self._nodes.tell(Question(Request.RECORD, status=status))

    def _combine(self, answers: dict[str, Answer]) -> Attribution:
        def reasons(*culprits: str) -> dict[str, str]:
            return {n: a.reason or a.trouble or a.bad_input for n, a in answers.items() if a.culprit in culprits}

        faulty, shared, unsure, silent = (
            reasons("node"),
            reasons("shared"),
            reasons("unknown", ""),
            self._missing(answers),
        )
        self.accused = sorted([*(node for node in faulty if answers[node].at_fault), *silent])
        parts = [
            summarize(faulty, " is at fault: "),
            f"{fold(silent)} is a suspect: {SILENT}" if silent else "",
            f"a shared fault hit {summarize(shared)}" if shared else "",
        ]
        if sentence := "; ".join(filter(None, parts)):
            culprit = "node" if faulty else "unknown" if silent else "shared"
            requeue = bool(silent) or any(answer.at_fault for answer in answers.values())
            return JobAttribution(culprit, sentence, node_at_fault=requeue)
        if unsure:
            return JobAttribution("unknown", f"cannot tell whether a node is at fault: {summarize(unsure)}")
        # A node's further remarks follow a semicolon, such as an error of the job's that it has seen.
        remarks = {node: remark for node, reason in reasons("job").items() if (remark := reason.partition("; ")[2])}
        return JobAttribution("job", "; ".join(filter(None, ("no node is at fault", summarize(remarks)))))

    def _missing(self, answers: dict[str, Answer]) -> list[str]:
        return [node for node in self._nodes.names if node not in answers]


def _age(job: Job) -> float:
    return time.time() - job.began_at
