"""Drains and resumes as NHC does, under its prefix. Pure."""

from nodevet.model import one_line
from nodevet.schedulers.slurm.drains import DrainStep
from nodevet.schedulers.slurm.state import SlurmNode

PREFIX = "NHC:"


def decide(node: SlurmNode, message: str, adopt_unexplained: bool) -> DrainStep:
    """`message` is "" for a run that passed."""
    ours = node.reason.startswith(PREFIX) or (adopt_unexplained and not node.reason)
    if node.out and not ours:
        return DrainStep(f"somebody else has taken the node out: {node.reason or 'no reason is given'}")
    if node.has("future"):
        return DrainStep("the node is not in service yet")
    if message:
        reason = f"{PREFIX} {one_line(message, 1000)}"
        if node.has("drain") and (node.reason == reason or node.rebooting):
            return DrainStep("the node is drained already")
        return DrainStep(f"drained the node: {message}", ("state=drain", f"reason={reason}"))
    if not node.out:
        return DrainStep("")
    if node.rebooting or node.has("invalid_reg"):
        return DrainStep("left the drain, as a reboot is pending or Slurm refuses the node's registration")
    return DrainStep("resumed the node", ("state=resume" if node.has("down", "fail") else "state=undrain",))
