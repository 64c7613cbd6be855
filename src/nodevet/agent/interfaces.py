"""What the agent needs from above. `serve` wires in whatever is configured."""

from typing import Protocol

from nodevet.api.fleet import Disruption
from nodevet.policy.record import Attempt


class Workloads(Protocol):
    async def obstacle(self, attempt: Attempt) -> str:
        """Why this repair must wait, or "": it would hit jobs, more may still come, or their state can't be read."""


class Rebooter(Protocol):
    async def reboot(self, attempt: Attempt) -> str:
        """Asks for a reboot after which the node stays out of service. Returns why it could not, or ""."""


class Reconciler(Protocol):
    async def reconcile(self) -> None:
        """For ever: mends the difference between the verdict and what a scheduler shows."""


class Permits(Protocol):
    async def permit(self, action: Disruption) -> str:
        """Why this node may not do that now, or ""."""


class Scheduler(Reconciler, Workloads, Protocol):
    @property
    def rebooter(self) -> Rebooter | None:
        """None if it has no way of its own, so that `repair.reboot_command` serves."""
