"""Where the NVIDIA driver is installed now. It may arrive, move or go while the agent runs."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from nodevet.host import driver_probes, mounts
from nodevet.host.view import Host, Unreadable

# They come before the host's own folders, where some other package may have left a library of another version.
PLACES = (
    "/run/nvidia/driver",  # the GPU Operator
    "/home/kubernetes/bin/nvidia",  # GKE
    "/var/lib/nvidia",  # Container-Optimized OS outside GKE
    "/opt/nvidia/current",  # Flatcar
    "/usr/local/glibc/usr",  # Talos
    "/usr/local/glibc",
    "/run/opengl-driver",  # NixOS
)


class DriverInstallation(NamedTuple):
    """One copy of the driver's library and the root that it lies under, as we reach them."""

    root: Path
    library: str


async def installations(host: Host) -> list[DriverInstallation]:
    """Every copy, the best first: those under `agent.driver_root`, then those of the loaded module's version."""
    chosen = []
    if host.driver_root:
        root = host.driver_root.absolute()
        libraries = await host.probe(f"the driver in {root}", driver_probes.libraries, str(root))
        chosen = [DriverInstallation(root, library) for library in libraries]
    found = await host.probe("the driver", driver_probes.installations, str(host.root), [*PLACES], await _remote(host))
    with contextlib.suppress(OSError):
        version = host.read("/sys/module/nvidia/version").strip() if len(found) > 1 else ""
        found.sort(key=lambda each: not each[1].endswith(f".so.{version}"))
    return [*chosen, *(DriverInstallation(Path(root), library) for root, library in found)]


async def _remote(host: Host) -> tuple[str, ...]:
    """The mount points where a mere guess could hang, or wake the automounter. /home is often one."""
    try:
        table = await mounts.table(host)
    except Unreadable:
        return ()
    return tuple(path for path, mount in table.items() if mount.network or mount.automounted)
