from nodevet.checks import Check, Findings, failed, lost, passed, skipped, unknown
from nodevet.checks.links import DeviceName, Rate, Speed
from nodevet.host import Host, net
from nodevet.model import Finding


class Ethernet(Check, tag="ethernet"):
    """Network interfaces have a link, at the expected speed.

    Without `device`, it covers each wired port from when it is first seen up. Virtual, wireless and USB interfaces
    and virtual functions count only when named. `nodevet clear --forget` forgets a port that was unplugged on purpose.

    Codes: `link-missing`, `link-down`, `link-speed`.
    """

    device: tuple[DeviceName, ...] = ()
    """One interface or several, which must all be up, such as `eth0` or `bond0`."""
    speed: Speed | None = None
    """The lowest speed that will do, such as `25Gb/s`. A bare number is Mb/s, as in `ethtool`."""
    groups: tuple[str, ...] = ("network",)

    @property
    def source(self) -> str:
        return " ".join([self.kind, *self.device])

    async def run(self, host: Host) -> Findings:
        found = {f"net:{each.name}": each for each in await net.interfaces(host, self.device, speed=bool(self.speed))}
        expected = [f"net:{name}" for name in self.device] or list(self.notes.seen)
        findings = [self._judge(subject, interface, subject in expected) for subject, interface in found.items()]
        if gone := [subject for subject in expected if subject not in found]:
            await host.require_sysfs()
            missing = (failed(each, "link-missing", f"{each.removeprefix('net:')} is missing") for each in gone)
            findings += [lost(finding, not self.device) for finding in missing]
        return findings or skipped("no wired network port")

    def _judge(self, subject: str, interface: net.Interface, expected: bool) -> Finding:
        name = interface.name
        if not interface.state:
            return unknown(subject, f"cannot read the state of {name}")
        if not interface.up and expected:
            return lost(failed(subject, "link-down", f"{name} is {interface.state}, expected up"), not self.device)
        if not interface.up:
            return skipped(f"{name} has not been seen up", subject)
        self.notes.seen[subject] = ""
        if not self.speed:
            return passed(subject, f"{name} is up")
        if not interface.speed:
            return unknown(subject, f"{name} is up, but does not tell its speed")
        if interface.speed < self.speed:
            return failed(subject, "link-speed", f"{name} runs at {Rate(interface.speed)}, expected {self.speed}")
        return passed(subject, f"{name} is up at {Rate(interface.speed)}")
