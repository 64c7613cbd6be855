"""Asks the driver whether any process computes on the GPUs that a hold is for."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from nodevet.host import Hung, Unreadable
from nodevet.model import Subject

if TYPE_CHECKING:
    from nodevet.agent.core import Agent


async def find_busy_gpus(agent: "Agent", subjects: Collection[str]) -> str | None:
    """A sentence that names a GPU in use, among the subjects or else on the whole node. None if all are free."""
    checks = {name: runner.check for name, runner in agent.pool.runners.items()}
    polled = False
    if any(map(Subject.is_gpu, agent.ledger.record.devices)) or agent.ledger.record.pending:
        from nodevet.checks.active.gpus import find_gpus

        try:  # not through the check, which is paused in maintenance, and doesn't tell the GPUs apart
            gpus = await find_gpus(agent.host.new_round()) if any(c.kind == "gpu" for c in checks.values()) else ()
        except (Unreadable, Hung, OSError):
            pass  # the check's last word stands, and the tests will report the driver
        else:
            polled = True
            if busy := [gpu for gpu in gpus if gpu.pids and (not subjects or gpu.subject in subjects)]:
                more = f", and so are {len(busy) - 1} more" if busy[1:] else ""
                return f"{busy[0].subject} is in use by process {min(busy[0].pids)}{more}"
    in_use = (name for name, check in checks.items() if check.devices_in_use() and not (polled and check.kind == "gpu"))
    return next((f"the devices of the check {name} are in use" for name in in_use), None)
