"""What Slurm's state of a node says about a past run, beside the node's own answer."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs.past.question import NOT_THE_JOB, NOTICING, AnswerSource, NodeAnswer, blame_faults
from nodevet.model import Culprit, format_utc, one_line
from nodevet.policy.blame import LONGEST_DELAY, is_reboot
from nodevet.schedulers.slurm.drains import MARK, STARTING
from nodevet.schedulers.slurm.ownership import PREFIX
from nodevet.schedulers.slurm.past.runs import PastRun
from nodevet.schedulers.slurm.state import SlurmNode

EPILOG = timedelta(minutes=1)
BOOTING = timedelta(minutes=30)  # a generous ResumeTimeout
GIVING_UP = timedelta(minutes=7)  # Slurm sets a dead node down after SlurmdTimeout, which is 5 minutes by default


def add_node_states(
    answers: Mapping[str, NodeAnswer], run: PastRun, nodes: Mapping[str, SlurmNode]
) -> list[NodeAnswer]:
    """The answers of the run's nodes, with what Slurm adds. A node's own word of a fault stands."""
    found = _doubt_early_boots([answers[name] for name in run.nodes], run)
    found = [each if each.faults else _judge(each, run, nodes.get(each.node)) for each in found]
    drained = [each for each in found if each.source is AnswerSource.SLURM and PREFIX in each.reason]
    if len(drained) == len(found) > 1 and len({nodes[each.node].reason for each in drained}) == 1:
        found = [replace(each, culprit=Culprit.SHARED) if each.culprit is Culprit.NODE else each for each in found]
    if run.missing and not any(each.culprit in NOT_THE_JOB for each in found):
        found += _find_missing_nodes(run, nodes)
    return found


def _doubt_early_boots(answers: list[NodeAnswer], run: PastRun) -> list[NodeAnswer]:
    """A boot soon after the start may be one that the job waited for, as with `sbatch --reboot` or power saving."""
    if not (start := run.start):
        return answers
    early = {
        each.node: boots
        for each in answers
        if (boots := [fault for fault in each.faults if is_reboot(fault) and fault.since - start <= BOOTING])
    }
    if run.state == "NODE_FAIL":  # the boot of the node that Slurm lost stays blamed
        lost = run.failed_node or (next(iter(early)) if len(early) == 1 else "")
        early.pop(lost, None)

    def without_boots(answer: NodeAnswer) -> NodeAnswer:
        if others := tuple(fault for fault in answer.faults if fault not in early[answer.node]):
            return blame_faults(answer.node, answer.source, others)
        reason = f"it booted at {format_utc(answer.faults[0].since)}, which may have been to start the job"
        return NodeAnswer(node=answer.node, source=answer.source, reason=reason, suspect=True)

    return [without_boots(each) if each.node in early else each for each in answers]


def _judge(answer: NodeAnswer, run: PastRun, node: SlurmNode | None) -> NodeAnswer:
    assert run.end
    lost = run.state == "NODE_FAIL"
    if lost and (answer.node == run.failed_node or (len(run.nodes) == 1 and not run.missing)):
        return _at_fault(
            answer.node, "Slurm lost it" + (f": {one_line(node.reason)}" if node and node.has("down") else "")
        )
    if not (node and node.out and node.since) or node.reason.startswith((STARTING, f"{PREFIX} in maintenance")):
        return answer
    taken_out = datetime.fromtimestamp(node.since, UTC)
    if not (run.start or run.end - LONGEST_DELAY) <= taken_out <= run.end + (GIVING_UP if node.has("down") else EPILOG):
        return answer
    in_time = taken_out <= run.end + NOTICING
    if node.has("down") and in_time and taken_out >= run.end - LONGEST_DELAY and not run.failed_node:
        return _at_fault(answer.node, _describe(node))
    if answer.culprit is Culprit.JOB and not node.has("down"):
        return answer  # its agent knows better
    blind = answer.source is AnswerSource.NONE
    if blind and node.reason.startswith(PREFIX) and (in_time or run.status == NODE_AT_FAULT):
        return _at_fault(answer.node, _describe(node))
    if blind:
        return NodeAnswer(node=answer.node, source=AnswerSource.SLURM, reason=_describe(node), suspect=True)
    return replace(answer, reason=f"{answer.reason}; {_describe(node)}", suspect=True)


def _find_missing_nodes(run: PastRun, nodes: Mapping[str, SlurmNode]) -> list[NodeAnswer]:
    """The nodes that Slurm took out as the run ended. They may be those that left no record of it."""
    assert run.end
    end, within = run.end.timestamp(), EPILOG.total_seconds()
    out = {name: node for name, node in nodes.items() if node.out and abs(node.since - end) <= within}
    out = {name: node for name, node in out.items() if name not in run.nodes and not node.reason.startswith(STARTING)}
    # Slurm requeues a job in the moment in which it sets one of its nodes down.
    down = [name for name, node in out.items() if node.has("down") and -30 <= node.since - end <= 2]
    if len(down) == run.missing and run.status != NODE_AT_FAULT:
        return [_at_fault(name, _describe(nodes[name])) for name in down]
    return [
        NodeAnswer(node=name, source=AnswerSource.SLURM, reason=_describe(node), suspect=True)
        for name, node in out.items()
    ]


def _at_fault(name: str, reason: str) -> NodeAnswer:
    return NodeAnswer(node=name, source=AnswerSource.SLURM, culprit=Culprit.NODE, reason=reason)


def _describe(node: SlurmNode) -> str:
    what, when = "set down" if node.has("down") else "drained", format_utc(datetime.fromtimestamp(node.since, UTC))
    return f"it was {what} at {when}: {one_line(node.reason.replace(MARK, ''))}"
