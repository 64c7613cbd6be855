"""Decides when to drain and resume a node as NHC does, under NHC's prefix."""

from nodevet.model import one_line
from nodevet.schedulers.slurm.drain_steps import NO_REASON, DrainStep, drain_step, resume_step, taken_out_by_other
from nodevet.schedulers.slurm.ownership import has_stale_reason, is_ours
from nodevet.schedulers.slurm.state import SlurmNode

PREFIX = "NHC:"


def decide(node: SlurmNode, message: str, adopt_unexplained: bool) -> DrainStep:
    """The step after a run of NHC. `message` is its failure, and is empty if it passed."""
    ours = is_ours(node, PREFIX) or (adopt_unexplained and not node.reason)
    if node.out and not ours:
        return DrainStep(taken_out_by_other(node))
    if node.has("future"):
        return DrainStep("the node is not in service yet")
    if message:
        if node.has("powering_down"):
            return DrainStep("the node is powering down")
        reason = f"{PREFIX} {one_line(message, 1000)}"
        if node.has("drain") and (node.reason == reason or node.rebooting):
            return DrainStep("the node is drained already")
        return drain_step(reason, message)
    if not node.out:
        return DrainStep("", (f"reason={NO_REASON}",) if has_stale_reason(node, PREFIX) else ())
    if node.rebooting or node.has("invalid_reg"):
        return DrainStep("left the drain, as a reboot is pending or Slurm refuses the node's registration")
    return resume_step(node)
