"""The options of the kind `cpu_speed`."""

from nodevet.checks.active.host_test import HostTest, LoadPlan
from nodevet.host import Host


class CpuSpeed(HostTest, tag="cpu_speed"):
    """Each core that this process may use gives the right answers to integer and floating-point work, which is timed.

    See [Host tests](host-tests.md#processors).

    Codes: `wrong-answer`, `hung`.
    """

    async def plan(self, host: Host) -> LoadPlan:
        from nodevet.checks.cpu_speed.plan import make_plan

        return await make_plan(host, self.notes)
