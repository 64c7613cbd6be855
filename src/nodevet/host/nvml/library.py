"""Lists where NVML may be, and decides whether it is worth starting a child to look for it again."""

import contextlib
import os

from msgspec import Struct

from nodevet.host import driver, driver_probes, file_probes
from nodevet.host.view import Host

NAME = driver_probes.LIBRARY
LONGEST_PAUSE = 600.0


def candidates(installed: list[driver.DriverInstallation]) -> list[str]:
    """The paths to try for the library. The bare name leaves it to the loader, which knows our own root best."""
    found = [NAME if each.root == each.root.parent else each.library for each in installed]
    return list(dict.fromkeys([*found, NAME]))


async def file_states(host: Host) -> dict[str, object]:
    """The state of each file that installing or loading a driver changes."""
    searched = [f"{folder}/{NAME}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    found: dict[str, object] = {}
    with contextlib.suppress(OSError):
        if libraries := [each.library for each in await driver.installations(host)]:
            found[NAME] = libraries
            searched += libraries
    for path in ("/etc/ld.so.cache", host.path("/proc/driver/nvidia/version"), *searched):
        with contextlib.suppress(OSError):
            found[path] = await host.probe("NVML's files", file_probes.file_info, path)
    return found


class NoGpuResult(Struct):
    """A poll in which NVML had no GPU. A child costs more than a whole round, so we look again ever less often."""

    error: int
    files: dict[str, object]
    since: float
    checked: float

    def is_valid(self, files: dict[str, object], now: float) -> bool:
        return files == self.files and now - self.checked < min(self.checked - self.since, LONGEST_PAUSE)
