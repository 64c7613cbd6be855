"""Keeps the node in maintenance while a reservation with `flags=maint` lasts."""

import contextlib

from nodevet.agent.handle import MAINTENANCE_LEASE, AgentHandle
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

OWNER = "slurm"


class ReservationFollower:
    """Slurm keeps other jobs out of a reservation, so this maintenance admits the jobs that do arrive."""

    def __init__(self, handle: AgentHandle, controller: SlurmController, options: SlurmOptions) -> None:
        self._handle = handle
        self._controller = controller
        self._options = options

    @property
    def active(self) -> bool:
        maintenance = self._handle.verdict.maintenance
        return bool(maintenance and maintenance.by == OWNER)

    async def follow(self, node: SlurmNode) -> None:
        reserved = self._options.maintenance and node.has("maintenance", "maint")
        reason = "a maintenance reservation in Slurm" if reserved else None
        lease = max(MAINTENANCE_LEASE, 4 * self._options.every)
        await self._handle.set_maintenance(OWNER, reason, lease, admits_jobs=True)

    async def confirm(self) -> None:
        """Asks Slurm now, so that the first job after the reservation gets real checks."""
        if self.active:
            with contextlib.suppress(SlurmError):  # the next poll reports it
                await self.follow(await self._controller.node())
