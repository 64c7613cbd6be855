"""The answer for a whole job, and how it follows from its nodes' answers."""

from collections.abc import Sequence

from msgspec.structs import replace

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.config import hosts
from nodevet.jobs.output import OutputBlame
from nodevet.jobs.output.result import name_culprit
from nodevet.jobs.past.question import NOT_THE_JOB, AnswerSource, NodeAnswer
from nodevet.model import Blame, Culprit
from nodevet.schedulers.slurm.past.runs import ENDED_BY_OTHERS, PastRun

_ENDINGS = {
    "TIMEOUT": "timed out",
    "DEADLINE": "timed out",
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory",
    "COMPLETED": "succeeded",
    "RUNNING": "still runs",
    "PENDING": "is pending",
    "COMPLETING": "is ending",
    "REQUEUED": "was requeued",
}
_OWN_ENDINGS = ("FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY")


class JobBlame(Blame, frozen=True, kw_only=True):
    """Whose fault it was that a job on several nodes failed. `node` is the first of those at fault, or empty."""

    job: str
    state: str  # now
    run: PastRun | None = None  # the one that this is about; None if none has failed
    runs: tuple[PastRun, ...] = ()  # all that are known, oldest first
    answers: tuple[NodeAnswer, ...] = ()
    line: str = ""  # of the job's output, if one shows a cause
    other_failures: int = 0  # tasks of its array

    @property
    def sentence(self) -> str:
        if not self.run:
            return self.reason
        verdict = name_culprit(self, hosts.fold(self.nodes))
        if self.run == self.runs[-1] and self.run.state == self.state:
            return f"job {self.job} {describe_ending(self.run)}; {verdict}: {self.reason}"
        now = describe_ending(PastRun(state=self.state))
        return f"job {self.job} {now}, and an earlier run {describe_ending(self.run)}; {verdict}: {self.reason}"


def describe_ending(run: PastRun) -> str:
    if run.status and run.state in ("FAILED", "REQUEUED", "PENDING", "COMPLETING"):
        return f"failed with status {run.status}"
    return "failed" if run.state == "FAILED" else _ENDINGS.get(run.state, f"is {run.state}")


def decide(blank: JobBlame, answers: Sequence[NodeAnswer], output: OutputBlame | None) -> JobBlame:
    """Fills in the culprit. A job can print anything, so its output never blames a node, and never clears one."""
    assert blank.run
    run, shown = blank.run, output if output and output.culprit is not Culprit.UNKNOWN else None
    guilty = [each for each in answers if each.culprit in NOT_THE_JOB]
    guilty.sort(key=lambda each: (each.culprit is Culprit.SHARED, each.faults[0].since if each.faults else run.end))
    nodes = tuple(each.node for each in guilty if each.culprit is Culprit.NODE)
    named = {name.lower() for name in (*output.nodes, *output.suspects)} if output else set()
    suspects = tuple(
        each.node for each in answers if each not in guilty and (each.suspect or each.node.lower() in named)
    )
    known = replace(blank, answers=tuple(answers), suspects=suspects, line=shown.line if shown else "")
    if guilty:
        faults = tuple(fault for each in guilty for fault in each.faults)
        reason = guilty[0].reason if len(nodes) == 1 else f"{guilty[0].node}: {guilty[0].reason}"
        return replace(
            known, culprit=guilty[0].culprit, node="".join(nodes[:1]), nodes=nodes, reason=reason, faults=faults
        )
    if run.state in ("NODE_FAIL", "BOOT_FAIL"):
        return replace(known, culprit=Culprit.NODE, reason="Slurm lost a node of the job, and no longer says which")
    hint = f"; by its output, {shown.sentence}" if shown else ""
    if doubt := _find_doubt(run, answers):
        return replace(known, reason=doubt + hint)
    well = f"no critical fault of {hosts.fold(run.nodes)} overlapped it"
    if shown and shown.culprit is Culprit.JOB:
        return replace(known, culprit=Culprit.JOB, reason=f"{well}, and {shown.reason}", suspects=())
    if run.status == NODE_AT_FAULT:  # such as for a user's own --health-check
        return replace(known, reason=f"{well}, but status {NODE_AT_FAULT} says that a guard blamed a node{hint}")
    if shown or run.state in ENDED_BY_OTHERS or not (run.status or run.state in _OWN_ENDINGS):
        return replace(known, reason=well + hint)
    return replace(known, culprit=Culprit.JOB, reason=well)


def _find_doubt(run: PastRun, answers: Sequence[NodeAnswer]) -> str | None:
    """Why the job's nodes can't all be cleared."""
    if run.missing:
        found = f"only {len(run.nodes)} of its {len(run.nodes) + run.missing} nodes" if run.nodes else "no node"
        return f"Slurm has forgotten that run, and {found} could be found with a record of it"
    if not (doubts := [each for each in answers if each.culprit is Culprit.UNKNOWN]):
        return None
    first = max(doubts, key=lambda each: each.suspect)
    others = f", nor could {len(doubts) - 1} more be cleared" if doubts[1:] else ""
    how = "could not be asked" if first.source is AnswerSource.NONE else "could not be cleared"
    return f"{first.node} {how}{others}: {first.reason}"
