import time
from pathlib import Path

from nodevet.checks import Check, failed, passed, unknown
from nodevet.config import Duration, OptionError
from nodevet.host import Host
from nodevet.model import Finding

_PROPERTIES = "LoadState,ActiveState,SubState,Result,ActiveExitTimestampMonotonic"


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
            command = [*await _systemctl(host), "show", f"--property={_PROPERTIES}", "--", self.unit]
            done = await host.run(command)
        except OSError as error:
            return unknown(subject, f"cannot run systemctl: {error.strerror}")
        if why := done.find_interruption():
            return unknown(subject, f"cannot ask systemd about {self.unit}: systemctl {why}")
        properties = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
        if done.status or not properties.get("ActiveState"):  # in a chroot, it succeeds and says nothing
            why = done.stderr.strip().partition("\n")[0] or f"systemctl exited with status {done.status}"
            return unknown(subject, f"cannot ask systemd about {self.unit}: {why}")
        return self._judge(subject, properties)

    def _judge(self, subject: str, properties: dict[str, str]) -> Finding:
        state, substate, result = (properties.get(name, "") for name in ("ActiveState", "SubState", "Result"))
        if state in ("active", "reloading", "refreshing"):
            return passed(subject, f"{self.unit} is {state}")
        if properties.get("LoadState") == "not-found":
            return failed(subject, "unit-missing", f"{self.unit} is not installed")
        if state == "failed" or substate.startswith("auto-restart"):
            return failed(subject, "unit-failed", f"{self.unit} has stopped ({result}), expected active")
        stopped = int(properties.get("ActiveExitTimestampMonotonic") or 0) / 1e6  # 0: never active in this boot
        if state in ("activating", "deactivating") and stopped and time.monotonic() - stopped < self.restart_within:
            return unknown(subject, f"{self.unit} is {state}")
        return failed(subject, "unit-inactive", f"{self.unit} is {state} ({substate}), expected active")

    async def preflight(self, host: Host) -> str:
        return "" if await host.which((await _systemctl(host))[0]) else "cannot run systemctl: no such program"


async def _systemctl(host: Host) -> list[str]:
    """The command that asks the host's systemd. A container that has no `systemctl` borrows the host's."""
    if host.root != Path("/") and not await host.which("systemctl") and await host.folders("/run/systemd/system"):
        return ["chroot", str(host.root), "systemctl"]
    return ["systemctl"]
