"""Reads what a node is made of, as short texts that are equal on nodes that are alike.

Only the texts under `DEVICES` have a device's name or address. What can't be read is left out.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nodevet.host import drives, file_probes, hardware, meminfo, net, pci, rdma
from nodevet.host.view import Host, Unreadable
from nodevet.model import Subject
from nodevet.model.facts import (
    CPU_MODEL,
    DEVICES,
    DRIVER_VERSION,
    GIB,
    GPU_ID,
    GPU_WIDTH,
    GPUS,
    MEMORY,
    SYSTEM_MODEL,
    name_odd_devices,
)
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


def describe_levels(fact: str, by_device: Mapping[str, float | None], form: str) -> Facts:
    """Such as `400 Gb/s, but 1 at 200 Gb/s`. It doesn't count the best, so a missing device is only one difference."""
    levels = {device: level for device, level in by_device.items() if level is not None}
    if not (counts := sorted(Counter(levels.values()).items(), reverse=True)):
        return {}
    best = form.format(counts[0][0])
    if not (lower := " and ".join(f"{count} at {form.format(level)}" for level, count in counts[1:])):
        return {fact: best}
    odd = name_odd_devices({device: form.format(level) for device, level in levels.items()}, best)
    return {fact: f"{best}, but {lower}", DEVICES + fact: odd}


def _describe_ports(network: str, ports: Sequence[tuple[str, bool, float | None]]) -> Facts:
    """Each port is its name, whether it is up, and its rate."""
    states = {name: "up" if up else "down" for name, up, _ in ports}
    rates = {name: rate for name, up, rate in ports if up}
    down = len(states) - len(rates)
    facts = {
        f"{network} ports": f"{len(states)}, of which {down} down" if down else str(len(states)),
        f"{DEVICES}{network} ports": name_odd_devices(states, "up"),
    }
    if None in rates.values():
        return facts
    return facts | describe_levels(f"{network} rate", {name: rate for name, rate in rates.items() if rate}, "{:g} Gb/s")


def _list_by_model(title: str, devices: Iterable[tuple[str, str, str]]) -> Facts:
    """A fact for each model, since two models' firmware can't be compared. Each device is a name, model and version."""
    by_model: dict[str, dict[str, str]] = {}
    for name, model, version in devices:
        if model and version:
            by_model.setdefault(" ".join(model.split()), {})[name] = version
    facts = {}
    for model, versions in by_model.items():
        facts[f"{title} ({model})"] = " and ".join(sorted({*versions.values()}))
        facts[f"{DEVICES}{title} ({model})"] = name_odd_devices(versions)
    return facts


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
    widths: dict[str, dict[str, int]] = {}
    # Never the speed, which drops while a device is idle.
    with contextlib.suppress(Hung):
        paths = await pci.paths(host, devices)
        for device in devices:
            if lanes := [link.width for link in paths.get(device.address, ()) if link.width]:
                name = GPU_WIDTH if device.is_gpu else f"{device.role} PCIe width ({device.id})"
                which = Subject.gpu(device.address) if device.is_gpu else device.address
                widths.setdefault(name, {})[which] = min(lanes)
    for name, by_device in widths.items():
        facts |= describe_levels(name, by_device, "x{}")
    return facts


async def _read_rdma(host: Host) -> Facts:
    await _require_folder(host, "/sys/class")  # a node with no RDMA modules has no class for them
    adapters = await host.folders("/sys/class/infiniband/*", "fw_ver", "board_id", "device/device", physical=True)
    models = (each.files.get("board_id") or each.files.get("device/device", "") for each in adapters)
    versions = (each.files.get("fw_ver", "") for each in adapters)
    facts = _list_by_model(
        "adapter firmware", zip((each.path.name for each in adapters), models, versions, strict=True)
    )
    # A RoCE port is counted with its network interface.
    ports = [port for port in await rdma.ports(host, counters=False) if port.for_jobs and port.link_layer != "Ethernet"]
    if all(port.state for port in ports):
        facts |= _describe_ports("InfiniBand", [(str(port), port.up, port.rate) for port in ports])
    return facts


async def _read_ethernet(host: Host) -> Facts:
    await _require_folder(host, "/sys/class/net")
    ports = [port for port in await net.interfaces(host, speed=True) if not port.function.on_hyper_v]
    if not all(port.state for port in ports):
        return {}
    return _describe_ports("Ethernet", [(port.name, port.up, port.speed) for port in ports])


async def _read_drives(host: Host) -> Facts:
    if not (own := await drives.list_drives(host)):
        await _require_folder(host, "/sys/block")
    own = [drive for drive in own if not drive.virtual]
    paths = [
        host.path((_NVME_FIRMWARE if drive.protocol == "nvme" else _DISK_FIRMWARE).format(drive.name)) for drive in own
    ]
    texts = await host.probe("drives' firmware", file_probes.read_all, paths)
    versions = ((drive.name, drive.model, (text or "").strip()) for drive, text in zip(own, texts, strict=True))
    return {"drives": str(sum(not drive.stopped for drive in own)), **_list_by_model("drive firmware", versions)}
