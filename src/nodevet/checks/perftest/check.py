"""The options of the kind `perftest`, and its run in loopback."""

from nodevet.checks.active.base import ActiveTest
from nodevet.checks.base import Findings, skipped
from nodevet.checks.links import DeviceName
from nodevet.config import OptionError
from nodevet.host import Host

SECONDS_PER_PORT = 2.0  # `ib_write_bw` sleeps for one of them


class Perftest(ActiveTest, tag="perftest"):
    """Each active InfiniBand or RoCE port writes to itself with `ib_write_bw`, from the package `perftest`.

    It measures the bandwidth, and warns if that is far below the link's rate. See [Host tests](host-tests.md#adapters).

    Codes: `rdma-error`, `rdma-slow`, `hung`.
    """

    program: str = ""
    """The path of `ib_write_bw`. If you don't set it, the test looks on the PATH."""
    device: tuple[DeviceName, ...] = ()
    """Only these adapters, such as `mlx5_0`. Virtual functions, iWARP and EFA are tested only if you name them."""
    gid_index: int | None = None
    """The GID that RoCE ports use. If you don't set it, each port uses its RoCE v2 GID, with IPv4 if it has one."""
    arguments: tuple[str, ...] = ()
    """More arguments for both ends, such as `["--tclass", "106"]`."""

    def __post_init__(self) -> None:
        if self.gid_index is not None and not 0 <= self.gid_index <= 255:
            raise OptionError("gid_index", "give a number from 0 to 255")

    async def planned_seconds(self, host: Host) -> float:
        if host.workload.brief:
            return 0.0
        from nodevet.checks.perftest.ports import find_ports

        return SECONDS_PER_PORT * len((await find_ports(self, host)).ports)

    async def run(self, host: Host) -> Findings:
        if host.workload.brief:
            return skipped("a preflight leaves out the loopback test")
        from nodevet.checks.perftest.ends import run_loopback
        from nodevet.checks.perftest.ports import find_ports

        plan = await find_ports(self, host)
        # One at a time, since ports share cards and PCIe switches.
        return [*[finding for port in plan.ports for finding in await run_loopback(host, port)], *plan.untested]
