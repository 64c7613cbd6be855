"""What the agent needs from above. `serve` wires in whatever is configured."""

from typing import Protocol


class Workloads(Protocol):
    async def obstacle(self) -> str:
        """Why a repair must wait, or "": the node holds jobs, may still get some, or its state can't be read."""


class Rebooter(Protocol):
    async def reboot(self, reason: str) -> str:
        """Asks for a reboot after which the node stays out of service. Returns why it could not, or ""."""


class Reconciler(Protocol):
    async def reconcile(self) -> None:
        """For ever: mends the difference between the verdict and what a scheduler shows."""


class Scheduler(Reconciler, Workloads, Rebooter, Protocol):
    pass
