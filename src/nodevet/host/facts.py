"""Reads what a node is made of, as short texts that are equal on nodes that are alike.

No text has a device's name, address or serial number. What can't be read is left out.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from nodevet.host import drives, file_probes, hardware, meminfo, net, pci, rdma
from nodevet.host.view import Host, Unreadable
from nodevet.model.facts import CPU_MODEL, DRIVER_VERSION, GIB, GPU_ID, GPU_WIDTH, GPUS, MEMORY, SYSTEM_MODEL
from nodevet.runtime.children import Hung

Facts = dict[str, str]
TIMEOUT = 5.0  # seconds for each source
_NVME_FIRMWARE, _DISK_FIRMWARE = "/sys/class/nvme/{}/firmware_rev", "/sys/block/{}/device/rev"
_FILES = {
    "kernel": ["/proc/sys/kernel/osrelease"],
    SYSTEM_MODEL: ["/sys/class/dmi/id/product_name"],
    "BIOS": ["/sys/class/dmi/id/bios_version"],
    DRIVER_VERSION: ["/sys/module/nvidia/version", "/sys/module/amdgpu/version"],
    "mlx5 driver": ["/sys/module/mlx5_core/version"],
}


class HostFacts(NamedTuple):
    facts: Facts
    timed_out: bool  # so another try may tell more


async def read_facts(host: Host) -> HostFacts:
    sources: Sequence[Callable[[Host], Awaitable[Facts]]]
    sources = _read_files, _read_cpus, _read_memory, _read_bus, _read_rdma, _read_ethernet, _read_drives
    facts: Facts = {}
    timed_out = False
    # Together, so that a source which hangs holds up the others' facts only once.
    for result in await asyncio.gather(*(read(host.within(TIMEOUT)) for read in sources), return_exceptions=True):
        if isinstance(result, dict):
            facts |= result
        elif isinstance(result, Hung | ChildProcessError):
            timed_out = True
        elif not isinstance(result, OSError | Unreadable):
            raise result
    return HostFacts({name: value for name, value in facts.items() if value}, timed_out)


def describe_levels(levels: Iterable[float], form: str) -> str:
    """Such as `400 Gb/s, but 1 at 200 Gb/s`. It doesn't count the best, so a missing device is only one difference."""
    if not (counts := sorted(Counter(levels).items(), reverse=True)):
        return ""
    lower = " and ".join(f"{count} at {form.format(level)}" for level, count in counts[1:])
    return form.format(counts[0][0]) + (lower and f", but {lower}")


def _describe_ports(up: Sequence[bool]) -> str:
    return f"{len(up)}, of which {up.count(False)} down" if False in up else str(len(up))


def _list_by_model(title: str, versions: Iterable[tuple[str, str]]) -> Facts:
    """A fact for each model, since two models' firmware can't be compared."""
    by_model: dict[str, set[str]] = {}
    for model, version in versions:
        if model and version:
            by_model.setdefault(" ".join(model.split()), set()).add(version)
    return {f"{title} ({model})": " and ".join(sorted(found)) for model, found in by_model.items()}


async def _require_folder(host: Host, path: str) -> None:
    """Finding no devices is a count of 0 only if sysfs shows their class."""
    if not await host.folders(path):
        raise Unreadable(f"there is no {path}")


async def _read_files(host: Host) -> Facts:
    paths = [(name, host.path(path)) for name, choices in _FILES.items() for path in choices]
    texts = await host.probe("facts", file_probes.read_all, [path for _, path in paths])
    return {name: text.strip() for (name, _), text in zip(paths, texts, strict=True) if text}


async def _read_cpus(host: Host) -> Facts:
    count, _, model = hardware.describe(host, ()).partition(" x ")
    return {"CPUs": count, CPU_MODEL: "" if model == "CPU" else model}


async def _read_memory(host: Host) -> Facts:
    return {MEMORY: f"{round(await meminfo.size(host, 'MemTotal') / 2**30)}{GIB}"}


async def _read_bus(host: Host) -> Facts:
    devices = [device for device in await pci.physical(host) if device.built_in and device.id]
    facts: Facts = {}
    if gpus := Counter(device.id for device in devices if device.is_gpu):
        gpu_id, count = max(gpus.items(), key=lambda item: (item[1], item[0]))
        facts = {GPU_ID: gpu_id, GPUS: str(count)}
    widths: dict[str, list[int]] = {}
    # Never the speed, which drops while a device is idle.
    with contextlib.suppress(Hung):
        paths = await pci.paths(host, devices)
        for device in devices:
            if lanes := [link.width for link in paths.get(device.address, ()) if link.width]:
                name = GPU_WIDTH if device.is_gpu else f"{device.role} PCIe width ({device.id})"
                widths.setdefault(name, []).append(min(lanes))
    return facts | {name: describe_levels(lanes, "x{}") for name, lanes in widths.items()}


async def _read_rdma(host: Host) -> Facts:
    await _require_folder(host, "/sys/class")  # a node with no RDMA modules has no class for them
    adapters = await host.folders("/sys/class/infiniband/*", "fw_ver", "board_id", "device/device", physical=True)
    models = (each.files.get("board_id") or each.files.get("device/device", "") for each in adapters)
    versions = (each.files.get("fw_ver", "") for each in adapters)
    facts = _list_by_model("adapter firmware", zip(models, versions, strict=True))
    # A RoCE port is counted with its network interface.
    ports = [port for port in await rdma.ports(host, counters=False) if port.for_jobs and port.link_layer != "Ethernet"]
    if all(port.state for port in ports):
        facts["InfiniBand ports"] = _describe_ports([port.up for port in ports])
        if None not in (rates := [port.rate for port in ports if port.up]):
            facts["InfiniBand rate"] = describe_levels(filter(None, rates), "{:g} Gb/s")
    return facts


async def _read_ethernet(host: Host) -> Facts:
    await _require_folder(host, "/sys/class/net")
    ports = [port for port in await net.interfaces(host, speed=True) if not port.function.on_hyper_v]
    if not all(port.state for port in ports):
        return {}
    speeds = [port.speed for port in ports if port.up]
    rate = "" if None in speeds else describe_levels(filter(None, speeds), "{:g} Gb/s")
    return {"Ethernet ports": _describe_ports([port.up for port in ports]), "Ethernet rate": rate}


async def _read_drives(host: Host) -> Facts:
    if not (own := await drives.list_drives(host)):
        await _require_folder(host, "/sys/block")
    own = [drive for drive in own if not drive.virtual]
    paths = [
        host.path((_NVME_FIRMWARE if drive.protocol == "nvme" else _DISK_FIRMWARE).format(drive.name)) for drive in own
    ]
    texts = await host.probe("drives' firmware", file_probes.read_all, paths)
    versions = ((drive.model, (text or "").strip()) for drive, text in zip(own, texts, strict=True))
    return {"drives": str(sum(not drive.stopped for drive in own)), **_list_by_model("drive firmware", versions)}
