"""Counts the node's jobs. `squeue` fetches the whole cluster's jobs, so the node's state decides when it is run."""

import time

from nodevet.model import JobCount
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.state import SlurmError

COUNTED = "jobs in Slurm"


class SlurmJobCounter:
    def __init__(self, controller: SlurmController, every: float) -> None:
        self._controller = controller
        self._every = every
        self._count = 0
        self._counted_in: object = None  # the node's state at that time
        self._counted_at = 0.0
        self._changed = False  # since then

    async def count(self, changed: bool) -> JobCount:
        self._changed |= changed
        try:
            node = await self._controller.node()  # first: jobs that are listed before the drain may not be all
            busy, state = node.has("allocated", "mixed", "completing"), (node.state, node.since)
            keep_for = self._every / 4 if self._changed else self._every * 5
            is_old = time.monotonic() - self._counted_at > keep_for
            # A node whose only job is suspended shows as idle, and its state doesn't tell when that job ends.
            if is_old or state != self._counted_in or busy != bool(self._count):
                self._count = len(await self._controller.jobs())
                self._counted_in, self._counted_at, self._changed = state, time.monotonic(), False
        except SlurmError as error:
            self._counted_in = None
            return JobCount.unknown(COUNTED, str(error))
        if busy and not self._count:
            return JobCount(counted=COUNTED, reason="Slurm shows the node as busy, but lists no job on it")
        return JobCount.of(self._count, COUNTED, kept_out=node.out)
