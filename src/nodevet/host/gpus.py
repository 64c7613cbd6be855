"""What the machine says about its GPUs without their driver's library."""

import os

from msgspec import Struct

from nodevet.host import file_probes, pci
from nodevet.host.view import Host
from nodevet.runtime.text import decode_text

_ROLES = {"10de": ("GPU",), "1002": ("GPU", "accelerator")}  # by vendor; an NVSwitch is an accelerator
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/host/container-manager", "/.singularity.d")


class PciGpu(Struct, frozen=True):
    address: str
    id: str  # vendor:device
    driver: str
    removable: bool
    numa: int | None = None


async def on_the_bus(host: Host) -> list[PciGpu]:
    cards = []
    for device in await pci.physical(host):
        vendor = device.folder.files.get("vendor", "").removeprefix("0x")
        if device.role in _ROLES.get(vendor, ()):
            path = f"/sys/bus/pci/devices/{device.address}"
            driver = "".join(folder.target.name for folder in await host.folders(f"{path}/driver"))
            nodes = [folder.number("numa_node") for folder in await host.folders(path, "numa_node")]
            numa = next((node for node in nodes if node is not None and node >= 0), None)
            cards.append(PciGpu(device.address, device.id or vendor, driver, device.removable, numa))
    return cards


async def all_asleep(host: Host) -> bool:
    """Whether there are NVIDIA GPUs, and each is powered down, as a laptop's is."""
    bound = await host.folders("/sys/bus/pci/drivers/nvidia/0*", "power/runtime_status")
    return bool(bound) and all(folder.files.get("power/runtime_status") == "suspended" for folder in bound)


async def in_container(host: Host) -> bool:
    """Whether we are in a container, where the bus also shows GPUs that we were not given."""
    return any([await host.folders(mark) for mark in _CONTAINER_MARKS])


def visible_devices(variable: str) -> list[str] | None:
    """The GPUs that a variable such as `CUDA_VISIBLE_DEVICES` names; None if it isn't set."""
    value = os.environ.get(variable)
    return None if value in (None, "all") else [name.strip() for name in str(value).split(",") if name.strip()]


async def imex_nodes(host: Host, path: str) -> str:
    """The text of the IMEX nodes file, which may lie on a network file system. It is empty if there is no file."""
    # IMEX may run on the host while the GPU Operator holds the driver.
    for root in dict.fromkeys(filter(None, (host.driver_root, await host.current_driver_root(), host.root))):
        file = str(root.absolute() / path.lstrip("/"))
        try:
            return decode_text(await host.probe(file, file_probes.read_bytes, file, file_probes.MAX_FILE), "replace")
        except ChildProcessError:  # our own trouble says nothing about the file
            raise
        except OSError:
            continue
    return ""
