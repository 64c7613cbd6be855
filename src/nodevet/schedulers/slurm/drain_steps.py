"""The steps that drain and resume a node. `nodevet nhc` shares them, so they know nothing of the verdict."""

from typing import NamedTuple

from nodevet.schedulers.slurm.ownership import is_ours
from nodevet.schedulers.slurm.state import SlurmNode

NO_REASON = "none"  # as sinfo shows an empty one, which scontrol can't set


class DrainStep(NamedTuple):
    why: str
    changes: tuple[str, ...] = ()  # for `scontrol update`

    def leaves_our_drain(self, before: SlurmNode) -> bool:
        return self.changes[0] == "state=drain" if self.changes else is_ours(before)


def taken_out_by_other(node: SlurmNode) -> str:
    return f"somebody else has taken the node out: {node.reason or 'no reason is given'}"


def drain_step(reason: str, summary: str) -> DrainStep:
    return DrainStep(f"drained the node: {summary}", ("state=drain", f"reason={reason}"))


def resume_step(node: SlurmNode) -> DrainStep:
    # `undrain` touches nothing else, and succeeds even if somebody was quicker. The reason may outlast the drain.
    change = "state=resume" if node.has("down", "fail") else "state=undrain"
    return DrainStep("resumed the node", (change, f"reason={NO_REASON}"))
