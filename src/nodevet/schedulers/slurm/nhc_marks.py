"""Drains and resumes as NHC does, under its prefix. Pure."""

from nodevet.model import one_line
from nodevet.schedulers.slurm.drains import Step
from nodevet.schedulers.slurm.state import Node

PREFIX = "NHC:"


def decide(node: Node, message: str, adopt_unexplained: bool) -> Step:
    """`message` is "" for a run that passed."""
    ours = node.reason.startswith(PREFIX) or (adopt_unexplained and not node.reason)
    if node.out and not ours:
        return Step(f"somebody else has taken the node out: {node.reason or 'no reason is given'}")
    if node.has("future"):
        return Step("the node is not in service yet")
    if message:
        reason = f"{PREFIX} {one_line(message, 1000)}"
        if node.has("drain") and (node.reason == reason or node.rebooting):
            return Step("the node is drained already")
        return Step(f"drained the node: {message}", ("state=drain", f"reason={reason}"))
    if not node.out:
        return Step("")
    if node.rebooting or node.has("invalid_reg"):
        return Step("left the drain, as a reboot is pending or Slurm refuses the node's registration")
    return Step("resumed the node", ("state=resume" if node.has("down", "fail") else "state=undrain",))
