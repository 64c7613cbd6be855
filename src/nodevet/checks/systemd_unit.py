from nodevet.checks import Check, failed, passed, unknown
from nodevet.config import Duration, OptionError
from nodevet.host import Host, Unreadable, systemd
from nodevet.model import Finding


class SystemdUnit(Check, tag="systemd_unit"):
    """A systemd unit is active, or reloading. Without systemd the outcome is `unknown`.

    A unit that has not yet started in this boot fails, and so does one that waits to be restarted after a crash.

    Codes: `unit-missing`, `unit-failed`, `unit-inactive`.
    """

    unit: str
    """Such as `slurmd` or `scratch.mount`."""
    restart_within: Duration = Duration(90)
    """How long an orderly restart may take. Meanwhile the outcome is `unknown`."""

    def __post_init__(self) -> None:
        if not self.unit or any(c in self.unit for c in "*?[ "):
            raise OptionError("unit", "must be the name of one unit")

    async def run(self, host: Host) -> Finding:
        subject = f"service:{self.unit.removesuffix('.service')}"
        try:
            unit = await systemd.unit(host, self.unit)
        except Unreadable as error:
            return unknown(subject, str(error))
        except OSError as error:
            return unknown(subject, f"cannot run systemctl: {error.strerror}")
        if unit.state in ("active", "reloading", "refreshing"):
            return passed(subject, f"{self.unit} is {unit.state}")
        if not unit.installed:
            return failed(subject, "unit-missing", f"{self.unit} is not installed")
        if unit.state == "failed" or unit.substate.startswith("auto-restart"):
            return failed(subject, "unit-failed", f"{self.unit} has stopped ({unit.result}), expected active")
        changing = unit.state in ("activating", "deactivating")
        if changing and unit.down_for is not None and unit.down_for < self.restart_within:
            return unknown(subject, f"{self.unit} is {unit.state}")
        return failed(subject, "unit-inactive", f"{self.unit} is {unit.state} ({unit.substate}), expected active")

    async def preflight(self, host: Host) -> str:
        return "" if await host.which("systemctl") else "cannot run systemctl: no such program"
