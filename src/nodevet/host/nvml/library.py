"""Lists where NVML may be, and decides whether it is worth starting a child to look for it again."""

import contextlib
import os

from msgspec import Struct

from nodevet.host import file_probes
from nodevet.host.view import Host

NAME = "libnvidia-ml.so.1"
LONGEST_PAUSE = 600.0
_FOLDERS = ("usr/lib64", "usr/lib/{}-linux-gnu", "usr/lib", "lib64", "lib/{}-linux-gnu", "lib", "")


def candidates(host: Host) -> list[str]:
    """The paths to try for the library. The bare name comes last, and leaves it to the loader."""
    root, machine = host.driver_root.absolute(), os.uname().machine
    folders = _FOLDERS if root != root.parent else ()
    return [*(str(root / folder.format(machine) / NAME) for folder in folders), NAME]


async def file_states(host: Host) -> dict[str, object]:
    """The state of each file that installing or loading a driver changes."""
    searched = [f"{folder}/{NAME}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    found: dict[str, object] = {}
    for path in ("/etc/ld.so.cache", host.path("/proc/driver/nvidia/version"), *searched, *candidates(host)[:-1]):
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
