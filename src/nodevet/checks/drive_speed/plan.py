"""Plans the load on the drives, and judges what each one's worker says."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from nodevet.checks.active.base import measured
from nodevet.checks.base import Check, failed, passed, skipped, unknown
from nodevet.config import Size
from nodevet.host import Host, Hung, cores
from nodevet.host.drive_targets import DriveTarget, list_targets
from nodevet.host.drives import DriveInfo
from nodevet.host.load_runner import WorkerResult, run_load
from nodevet.model import Better, Device, Finding, Measurement

if TYPE_CHECKING:
    from nodevet.checks.drive_speed.check import DriveSpeed

SECONDS, FEWEST_SECONDS, SECONDS_IN_ALL = 0.8, 0.3, 4.0  # for one drive, for one of many, and for all
TOLERANCE = 0.35  # an SSD's speed depends on how its data was written, and on its own housekeeping
WIDE_TOLERANCE = 0.6  # for a file, and under a hypervisor
_START = 0.1  # seconds


class DrivePlan(NamedTuple):
    targets: list[tuple[DriveTarget, Device | None]]
    skips: list[Finding]
    drive_seconds: float = 0.0
    is_guest: bool = False

    @property
    def seconds(self) -> float:
        return len(self.targets) * (_START + self.drive_seconds)

    async def run(self, host: Host) -> list[Finding]:
        findings = []
        for target, device in self.targets:  # one at a time, since drives share controllers and PCIe switches
            findings.append(replace(self._judge(target, await self._load(host, target)), device=device))
        return findings + self.skips

    async def _load(self, host: Host, target: DriveTarget) -> WorkerResult:
        plan = (
            host.path(f"/dev/{target.block}") if target.may_read else "",
            target.rotational,
            host.path(f"/sys/block/{target.block}/stat"),
            [(host.path(mount), folder) for mount, folder in target.folders],
        )
        try:
            return (await run_load(host, "drive", plan, self.drive_seconds, [0], self.drive_seconds, target.block))[0]
        except Hung as hung:  # it names the worker of an earlier run, if that is what is in the way
            return WorkerResult(hung=True) if str(hung) else WorkerResult(error="the test ran out of time")

    def _judge(self, target: DriveTarget, result: WorkerResult) -> Finding:
        drive = target.drive
        subject, name = f"disk:{drive.name}", f"{drive.name} ({drive.model})" if drive.model else drive.name
        if result.wrong:
            return failed(subject, "wrong-answer", f"{name} gave wrong data: {result.wrong}")
        if result.io_error:
            return failed(subject, "io-error", f"{name} failed under the test: {result.io_error}")
        if result.hung:
            return failed(subject, "hung", f"{name} has stopped answering the test's reads or writes")
        if why := result.error or result.skip:
            message = f"{name} was not tested: {why}"
            return unknown(subject, message) if result.error else skipped(message, subject)
        # A provider's volume bursts and is throttled. Only NVMe drives are passed through to guests.
        is_virtual = target.virtual or (self.is_guest and drive.protocol != "nvme")
        remark = "it is a virtual disk" if is_virtual else result.remark
        tolerance = WIDE_TOLERANCE if self.is_guest or result.method == "file" else TOLERANCE
        how = (
            "MB/s",
            None if remark else Better.HIGHER,
            f"{drive.model}, {Size(target.size)}, {result.method}".lstrip(", "),
            tolerance,
        )
        seen = f"{name} gave back what was written" if result.method == "file" else f"{name} can be read"
        finding = passed(subject, f"{seen}; its speed is not compared, as {remark}" if remark else seen)
        return measured(finding, *(Measurement(what, round(value, 1), *how) for what, value in result.speeds.items()))


async def make_plan(check: "DriveSpeed", host: Host) -> DrivePlan:
    if host.workload.brief:
        return DrivePlan([], [skipped("a preflight leaves out the drives")])
    targets, skips = [], []
    for target in await list_targets(host):
        drive = target.drive
        device = _identify(check, drive)
        if why := _find_obstacle(check, target):
            skips.append(replace(skipped(f"{drive.name} was not tested: {why}", f"disk:{drive.name}"), device=device))
        else:
            targets.append((target, device))
    if not targets:
        return DrivePlan([], skips or [skipped("no local drive")])
    seconds = min(max(SECONDS_IN_ALL / len(targets), FEWEST_SECONDS), SECONDS)
    return DrivePlan(targets, skips, seconds, await cores.is_virtual_machine(host))


def _find_obstacle(check: "DriveSpeed", target: DriveTarget) -> str | None:
    drive = target.drive
    if {drive.name, *drive.blocks} & set(check.exclude):
        return "it is in `exclude`"
    if not drive.ready:
        return f"its state is {drive.state}"
    if drive.suspended:
        return "it is suspended"
    if not (target.may_read or target.folders):
        return "its device is not ours to read, and no local file system on it can be written"
    return None if target.size else "it is empty"


def _identify(check: Check, drive: DriveInfo) -> Device | None:
    """The device, as the kind `drive` gives it."""
    if drive.virtual or not drive.identity:
        return None
    # A boot can give a bad drive's name to its neighbour, which the policy would then take for its replacement.
    problems = [other.notes.data.get("problems", {}) for other in check.neighbours if other.kind == "drive"]
    is_reserved = any(row[0] == drive.name and key != drive.identity for each in problems for key, row in each.items())
    return Device("" if is_reserved else drive.identity, product=drive.model)
