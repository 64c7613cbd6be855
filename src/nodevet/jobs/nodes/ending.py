"""Why a guard has ended its job."""

from collections.abc import Sequence
from dataclasses import dataclass

from nodevet.jobs.answers import Attribution


@dataclass(frozen=True)
class Ending:
    reason: str
    nodes: Sequence[str] = ()  # those at fault, or suspected; with any, the job should be requeued
    status: int = 0  # of the guard otherwise; 0 leaves the command's
    stalled: bool = False

    def explain(self, blame: Attribution) -> str:
        """The reason, with what the nodes have said since."""
        if not self.stalled:
            return blame.sentence if blame.node_at_fault else self.reason
        return f"{self.reason}; {blame.sentence}" if blame.culprit != "job" or not self.nodes else self.reason
