"""The options of the kind `drive_speed`."""

from nodevet.checks.active.host_test import HostTest, LoadPlan
from nodevet.checks.links import DeviceName
from nodevet.host import Host


class DriveSpeed(HostTest, tag="drive_speed"):
    """Each local drive can be read, which is timed. It never writes to a device.

    If it may not read the device, it writes an unnamed file and reads that back.
    See [Host tests](host-tests.md#drives).

    Codes: `io-error`, `wrong-answer`, `hung`.
    """

    exclude: tuple[DeviceName, ...] = ()
    """Drives to leave alone, such as `nvme3` or `sdb`."""

    async def plan(self, host: Host) -> LoadPlan:
        from nodevet.checks.drive_speed.plan import make_plan

        return await make_plan(self, host)
