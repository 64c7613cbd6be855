"""Whose drain it is, and what to do about it. Pure: the agent and the hooks decide alike."""

from collections.abc import Collection
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.mirror import UNREAD
from nodevet.model import AGENT, ClearsOn, Fault, Refused, Verdict, one_line
from nodevet.schedulers.slurm.state import SlurmJob, SlurmNode

PREFIX = "nodevet:"
STARTING = f"{PREFIX} starting"
MARK = " [needs repair]"  # tells an agent that has lost its state that passing checks prove nothing
INHERITED = "inherited-drain"
_ISSUED = "reboot issued"  # Slurm appends it at a reboot, but replaces a whole reason that has it already
_THEIRS = "; to be rebooted for: "
_MENDS_ITSELF = (ClearsOn.PASSES, ClearsOn.RECOVERY, ClearsOn.EXPIRY)


class DrainStep(NamedTuple):
    why: str
    changes: tuple[str, ...] = ()  # for `scontrol update`


def reason_for(verdict: Verdict, deep: Collection[str] = ()) -> str:
    """The reason that the node should be drained with, or "". `deep` names the checks that no timer runs again."""
    if not isinstance(answer := policy.admit(verdict), Refused):
        return ""
    faults = [fault for fault in verdict.faults if fault.stops_work]
    if not faults and not verdict.maintenance:
        return STARTING
    obstacle = answer.reason if faults else "in maintenance"
    text = one_line(obstacle.replace('"', "'"), 180).replace(MARK.strip(), "(needs repair)")
    text = text.replace(_ISSUED, "reboot-issued")
    return f"{PREFIX} {text}{MARK if any(_lasts(fault, deep) for fault in faults) else ''}"


def _lasts(fault: Fault, deep: Collection[str]) -> bool:
    return fault.check in deep or (fault.clears_on not in _MENDS_ITSELF and fault.code != UNREAD)


def is_open(verdict: Verdict, code: str) -> bool:
    return any((fault.check, fault.code) == (AGENT, code) for fault in verdict.faults)


def is_ours(node: SlurmNode, refused_at: float = 0) -> bool:
    """Slurm's `Prolog error` is ours only if our Prolog had just refused a job: the site may have others."""
    if node.has("down") and node.reason.endswith(f"{_ISSUED} : reboot complete"):
        return False  # somebody asked for `nextstate=down`
    just_refused = refused_at and -5 <= node.since - refused_at <= 30
    return node.reason.startswith(PREFIX) or bool(just_refused and node.reason == "Prolog error")


def is_marked(node: SlurmNode) -> bool:
    return node.out and is_ours(node) and MARK in node.reason


def may_return(node: SlurmNode) -> bool:
    """Whether Slurm may put the node into service by itself, as soon as its slurmd registers."""
    return node.has("reboot_issued") or (node.has("down") and not node.has("drain") and not is_ours(node))


def decide(node: SlurmNode, reason: str, refused_at: float = 0) -> DrainStep:
    """`reason` is what `reason_for` gave."""
    if not is_ours(node, refused_at) and node.out:
        return DrainStep(f"somebody else has taken the node out: {node.reason or 'no reason is given'}")
    if node.has("future"):
        return DrainStep("the node is not in service yet")
    if reason:
        if node.rebooting and (theirs := node.reason.partition(_THEIRS)[2] if is_ours(node) else node.reason):
            reason += _THEIRS + one_line(theirs.replace('"', "'"), 80)  # a plain reboot's reason drains nothing
        if node.has("drain") and node.reason == reason:
            return DrainStep("the node is drained already")
        if node.has("reboot_issued") and node.has("drain"):
            return DrainStep("the node is drained, and rebooting")
        return DrainStep(
            f"drained the node: {reason.removeprefix(PREFIX).strip()}", ("state=drain", f"reason={reason}")
        )
    if not node.out:
        return DrainStep("the node is in service")
    if node.rebooting:
        return DrainStep("a reboot is pending, which a resume would cancel")
    if node.has("invalid_reg"):
        return DrainStep("Slurm refuses the node's registration")
    # `undrain` touches nothing else, and succeeds even if somebody was quicker.
    return DrainStep("resumed the node", ("state=resume" if node.has("down", "fail") else "state=undrain",))


def keep_out(node: SlurmNode) -> tuple[str, ...]:
    """For a drain that is otherwise left alone. A reboot that outlasts `ResumeTimeout` turns it into a bare `down`,
    which Slurm may lift by itself."""
    lapsed = node.out and is_ours(node) and not node.has("drain") and not node.rebooting
    return ("state=drain", f"reason={node.reason}") if lapsed else ()


def repair_obstacle(node: SlurmNode, jobs: Collection[SlurmJob]) -> str:
    if node.rebooting:
        return "a reboot is pending in Slurm"
    if node.out and not is_ours(node):
        return f"somebody else has taken the node out: {node.reason or 'no reason is given'}"
    if not node.has("drain"):
        return "the node is not drained yet"
    if _ISSUED in node.reason:
        return "the drain's reason is not renewed since the last reboot"
    if jobs or node.has("allocated", "mixed", "completing"):
        return f"the node still holds {f'job {next(iter(jobs)).id}' if len(jobs) == 1 else 'jobs'}"
    return ""
