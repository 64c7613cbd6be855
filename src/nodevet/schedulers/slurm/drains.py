"""Pure functions that decide when to drain and resume a node. The agent and the hooks share them."""

from collections.abc import Collection
from typing import NamedTuple

from nodevet import policy
from nodevet.model import AGENT, MIRROR_UNREAD, ClearsOn, Decision, Fault, Granted, Refused, Verdict, one_line
from nodevet.schedulers.slurm.state import SlurmJob, SlurmNode

PREFIX = "nodevet:"
STARTING = f"{PREFIX} starting"
MARK = " [needs repair]"  # tells an agent that has lost its state that passing checks prove nothing
INHERITED = "inherited-drain"  # the code of the fault that stands for such a drain
_REBOOT_ISSUED = "reboot issued"  # Slurm appends it at a reboot, but replaces a whole reason that has it already
_REBOOT_REASON = "; to be rebooted for: "
_CLEARS_BY_ITSELF = (ClearsOn.PASSES, ClearsOn.RECOVERY, ClearsOn.EXPIRY)


class DrainStep(NamedTuple):
    why: str
    changes: tuple[str, ...] = ()  # for `scontrol update`


def drain_reason(verdict: Verdict, deep: Collection[str] = ()) -> str:
    """The Reason that Slurm should show, which is empty for a node in service. `deep` names the deep checks."""
    if not isinstance(answer := policy.admit(verdict), Refused):
        return ""
    faults = [fault for fault in verdict.faults if fault.stops_work]
    if not faults and not verdict.maintenance:
        return STARTING
    text = answer.reason if faults else "in maintenance"
    text = one_line(text.replace('"', "'"), 180).replace(MARK.strip(), "(needs repair)")
    text = text.replace(_REBOOT_ISSUED, "reboot-issued")
    return f"{PREFIX} {text}{MARK if any(_needs_repair(fault, deep) for fault in faults) else ''}"


def _needs_repair(fault: Fault, deep: Collection[str]) -> bool:
    return fault.check in deep or (fault.clears_on not in _CLEARS_BY_ITSELF and fault.code != MIRROR_UNREAD)


def has_agent_fault(verdict: Verdict, code: str) -> bool:
    return any((fault.check, fault.code) == (AGENT, code) for fault in verdict.faults)


def is_ours(node: SlurmNode, refused_at: float = 0) -> bool:
    """Whether we set the node's reason. `Prolog error` counts only if our Prolog had just refused a job."""
    if node.has("down") and node.reason.endswith(f"{_REBOOT_ISSUED} : reboot complete"):
        return False  # somebody asked for `nextstate=down`
    just_refused = refused_at and -5 <= node.since - refused_at <= 30
    return node.reason.startswith(PREFIX) or bool(just_refused and node.reason == "Prolog error")


def is_marked(node: SlurmNode) -> bool:
    return node.out and is_ours(node) and MARK in node.reason


def may_return(node: SlurmNode) -> bool:
    """Whether Slurm may put the node into service by itself, as soon as its slurmd registers."""
    return node.has("reboot_issued") or (node.has("down") and not node.has("drain") and not is_ours(node))


def decide(node: SlurmNode, reason: str, refused_at: float = 0) -> DrainStep:
    """The step that makes Slurm show the `reason` that `drain_reason` gave, as far as that is up to us."""
    if not is_ours(node, refused_at) and node.out:
        return DrainStep(taken_out_by_other(node))
    if node.has("future"):
        return DrainStep("the node is not in service yet")
    if reason:
        if node.rebooting and (theirs := node.reason.partition(_REBOOT_REASON)[2] if is_ours(node) else node.reason):
            reason += _REBOOT_REASON + one_line(theirs.replace('"', "'"), 80)  # a plain reboot's reason drains nothing
        if node.has("drain") and node.reason == reason:
            return DrainStep("the node is drained already")
        if node.has("reboot_issued") and node.has("drain"):
            return DrainStep("the node is drained, and rebooting")
        return drain_step(reason, reason.removeprefix(PREFIX).strip())
    if not node.out:
        return DrainStep("the node is in service")
    if node.rebooting:
        return DrainStep("a reboot is pending, which a resume would cancel")
    if node.has("invalid_reg"):
        return DrainStep("Slurm refuses the node's registration")
    return resume_step(node)


def taken_out_by_other(node: SlurmNode) -> str:
    return f"somebody else has taken the node out: {node.reason or 'no reason is given'}"


def drain_step(reason: str, summary: str) -> DrainStep:
    return DrainStep(f"drained the node: {summary}", ("state=drain", f"reason={reason}"))


def resume_step(node: SlurmNode) -> DrainStep:
    # `undrain` touches nothing else, and succeeds even if somebody was quicker.
    return DrainStep("resumed the node", ("state=resume" if node.has("down", "fail") else "state=undrain",))


def restore_drain(node: SlurmNode) -> tuple[str, ...]:
    """The changes that put our drain back if Slurm has dropped it, with the reason as it is."""
    # A reboot that outlasts `ResumeTimeout` turns a drain into a bare `down`, which Slurm may lift by itself.
    lapsed = node.out and is_ours(node) and not node.has("drain") and not node.rebooting
    return ("state=drain", f"reason={node.reason}") if lapsed else ()


def may_repair(node: SlurmNode, jobs: Collection[SlurmJob]) -> Decision:
    if node.rebooting:
        return Refused("a reboot is pending in Slurm")
    if node.out and not is_ours(node):
        return Refused(taken_out_by_other(node))
    if not node.has("drain"):
        return Refused("the node is not drained yet")
    if _REBOOT_ISSUED in node.reason:
        return Refused("the drain's reason is not renewed since the last reboot")
    if jobs or node.has("allocated", "mixed", "completing"):
        return Refused(f"the node still holds {f'job {next(iter(jobs)).id}' if len(jobs) == 1 else 'jobs'}")
    return Granted()
