"""The options of the kind `memory_speed`."""

from nodevet.checks.active.host_test import HostTest, LoadPlan
from nodevet.host import Host


class MemorySpeed(HostTest, tag="memory_speed"):
    """Each NUMA node's memory keeps a pattern while its own cores copy and read it, which is timed.

    See [Host tests](host-tests.md#memory).

    Codes: `wrong-answer`, `hung`.
    """

    async def plan(self, host: Host) -> LoadPlan:
        from nodevet.checks.memory_speed.plan import make_plan

        return await make_plan(host)
