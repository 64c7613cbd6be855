from collections.abc import Iterator

from nodevet.checks import Check, Findings, failed, lost, passed, skipped, unknown, warned
from nodevet.checks.links import DeviceName, Rate
from nodevet.config import Duration, OptionError
from nodevet.host import Host, rdma
from nodevet.model import Finding


class Infiniband(Check, tag="infiniband"):
    """InfiniBand and RoCE ports are active at the expected rate, and don't flap. Growing error counts are a warning,
    and so is a counter that is full, as it hides new errors.

    Without `device`, it covers each port from when it is first seen active. Virtual functions and software devices
    count only when named. `nodevet clear --forget` forgets a port that was unplugged on purpose.

    Codes: `ib-missing`, `ib-down`, `ib-rate`, `ib-flapping`, `ib-errors`, `ib-counter-full`.
    """

    device: tuple[DeviceName, ...] = ()
    """One adapter or several, whose ports must all be active, such as `mlx5_0`."""
    port: int | None = None
    """Only this port of each `device`."""
    rate: Rate | None = None
    """The lowest rate that will do, such as `400Gb/s`. A bare number is Gb/s, as in `ibstat`."""
    max_flaps: int = 2
    """How often a link may go down within `window`."""
    max_errors: int = 120
    """How much each counter of link errors, such as `symbol_error`, may grow within `window`."""
    window: Duration = Duration(3600)
    """How long a flap or an error counts."""
    groups: tuple[str, ...] = ("network",)

    def __post_init__(self) -> None:
        if self.port is not None and not self.device:
            raise OptionError("device", "this key is required with port")

    @property
    def source(self) -> str:
        return " ".join([self.kind, *self.device, *([] if self.port is None else [str(self.port)])])

    async def run(self, host: Host) -> Findings:
        ports = [port for port in await rdma.ports(host, self.device) if self.port in (None, port.number)]
        found = {f"ib:{port.device}/{port.number}": port for port in ports}
        findings: list[Finding] = []
        for subject, port in found.items():
            findings += list(self._problems(subject, port, host.clock())) or [passed(subject, f"{port} is active")]
        expected = [f"ib:{device}/{self.port or 1}" for device in self.device] or list(self.notes.seen)
        if gone := [subject for subject in expected if subject not in found]:
            await host.require_sysfs()
            missing = (failed(each, "ib-missing", f"{each[3:].replace('/', ' port ')} is missing") for each in gone)
            findings += [lost(finding, not self.device) for finding in missing]
        return findings or skipped("no InfiniBand or RoCE adapter")

    def _problems(self, subject: str, port: rdma.RdmaPort, now: float) -> Iterator[Finding]:
        if not port.state:
            yield unknown(subject, f"cannot read the state of {port}")
            return
        if not (port.up or self.device or subject in self.notes.seen):
            yield skipped(f"{port} has not been seen active", subject)
            return
        if not port.up:
            how = port.physical_state and f" ({port.physical_state})"
            hint = "; is a subnet manager running?" if port.state == "INIT" else ""
            down = failed(subject, "ib-down", f"{port} is {port.state}{how}, expected ACTIVE{hint}")
            yield lost(down, not self.device)
        else:
            self.notes.seen[subject] = ""
            if self.rate and not port.rate:
                yield unknown(subject, f"cannot read the rate of {port}")
            elif self.rate and port.rate and port.rate < self.rate:
                yield failed(subject, "ib-rate", f"{port} runs at {Rate(port.rate)}, expected {self.rate:g}")
        yield from self._counted(subject, port, now)

    def _counted(self, subject: str, port: rdma.RdmaPort, now: float) -> Iterator[Finding]:
        rises = {
            name: self.notes.growth(subject, name, value, now, self.window) for name, value in port.counters.items()
        }
        if (flaps := rises.pop(rdma.DOWNED, 0)) > self.max_flaps:
            message = f"{port} went down {flaps} times in {self.window}, the limit is {self.max_flaps}"
            yield failed(subject, "ib-flapping", message)
        if grown := ", ".join(f"{name} rose by {rise}" for name, rise in rises.items() if rise > self.max_errors):
            yield warned(subject, "ib-errors", f"{port}: {grown} in {self.window}, the limit is {self.max_errors}")
        if full := ", ".join(name for name, value in port.counters.items() if value == rdma.CEILINGS[name]):
            yield warned(subject, "ib-counter-full", f"{port}: {full} can count no higher; reset it with perfquery -R")
