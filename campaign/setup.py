"""What one run is asked to be, and the limits that follow from that."""

from typing import NamedTuple


class Setup(NamedTuple):
    seed: int
    minutes: float  # 0 for the short form
    nodes: int
    old: int  # of those, the last ones run 0.1.0
    database: str
    two_nodes: float  # the share of episodes that begin with a job on two nodes; half as many other jobs take two
    only: list[str]
    sabotage: str | None

    @property
    def at_once(self):
        return max(1, (self.nodes + 1) // 3)

    @property
    def max_out(self):
        return max(1, self.nodes // 4)

    @property
    def hang(self):
        """After which a script or a mount is hung. The short form has no hang, and a stall must not pass for one."""
        return "8s" if self.minutes else "60s"

    @property
    def silent_after(self):
        """In the short form, a stall must not free a node's slot under `max_out` either."""
        return "6s" if self.minutes else "60s"
