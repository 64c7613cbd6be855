"""AMD's GPUs, as the amdgpu driver shows them in sysfs."""

import re
from typing import NamedTuple

from msgspec import Struct

from nodevet.host.view import Folder, Host
from nodevet.model import PCI_ADDRESS

_DETAILS = ("unique_id", "product_name", "serial_number", "vbios_version", "ras/*_err_count", "ras/gpu_vram_bad_pages")
_KFD = "/sys/class/kfd/kfd"  # the part of the driver that ROCm computes through


class AmdCard(Struct, frozen=True):
    address: str
    uuid: str
    product: str
    serial: str
    vbios: str
    errors: dict[tuple[str, str], int]  # by block, such as `umc`, and `ue` or `ce`; empty without RAS
    unreserved: int  # bad pages that the driver could not take out of use
    indices: tuple[int, ...]  # as ROCR_VISIBLE_DEVICES counts: one for each partition, or none if ROCm can't use it
    busy: bool  # a process computes on it


class _KfdNode(NamedTuple):
    """A GPU, or one partition of it, as ROCm sees it."""

    slot: str  # the PCI address without its function
    gpu_id: str


async def cards(host: Host) -> list[AmdCard]:
    """AMD's GPUs in the order of their addresses. One that sleeps has no details, as asking would wake it."""
    found = {}
    for folder in await host.folders("/sys/class/drm/card*/device", "vendor", "uevent", "power/runtime_status"):
        uevent = folder.files.get("uevent", "")
        address = PCI_ADDRESS.fullmatch(folder.target.name) or re.search(r"(?<=PCI_SLOT_NAME=)\S+", uevent)
        if address and folder.number("vendor", 16) == 0x1002:
            if folder.files.get("power/runtime_status") != "suspended":
                path = f"/sys/class/drm/{folder.path.parent.name}/device"
                folder = next(iter(await host.folders(path, *_DETAILS)), folder)
            found[address[0]] = folder
    if not found:
        return []
    # Without KFD nothing can compute, and the order of the bus stands in.
    nodes = await _read_nodes(host) or [_KfdNode(address.partition(".")[0], "") for address in sorted(found)]
    in_use = await _read_ids_in_use(host, nodes)
    return [_card(address, found[address], nodes, in_use) for address in sorted(found)]


async def _read_nodes(host: Host) -> list[_KfdNode]:
    """The GPUs in ROCm's order. The kernel hides those that a device cgroup forbids, from ROCm as from us."""
    nodes = {}
    for folder in await host.folders(f"{_KFD}/topology/nodes/*", "gpu_id", "properties"):
        values = {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", folder.files.get("properties", ""))}
        if values.get("simd_count") and folder.path.name.isdecimal():  # a CPU has none
            location = values.get("location_id", 0)  # the bus, the device, and in the last three bits the partition
            slot = f"{values.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
            nodes[int(folder.path.name)] = _KfdNode(slot, folder.files.get("gpu_id", ""))
    return [nodes[number] for number in sorted(nodes)]


async def _read_ids_in_use(host: Host, nodes: list[_KfdNode]) -> set[str]:
    """The `gpu_id` of each node on which a process has memory or a queue. A monitor opens KFD too, but has neither."""
    in_use: set[str] = set()
    for process in await host.folders(f"{_KFD}/proc/*", "vram_*", "queues/*/gpuid"):
        if not process.files:  # an older kernel doesn't say which GPUs it uses
            in_use.update(node.gpu_id for node in nodes)
        in_use.update(text for name, text in process.files.items() if name.startswith("queues/"))
        in_use.update(node.gpu_id for node in nodes if process.number(f"vram_{node.gpu_id}"))
    return in_use


def _card(address: str, folder: Folder, nodes: list[_KfdNode], in_use: set[str]) -> AmdCard:
    indices = tuple(index for index, node in enumerate(nodes) if node.slot == address.partition(".")[0])
    files = folder.files
    return AmdCard(
        address=address,
        uuid=f"GPU-{files['unique_id']}" if files.get("unique_id", "").strip("0") else "",  # as ROCm spells it
        product=files.get("product_name", ""),
        serial=files.get("serial_number", ""),
        vbios=files.get("vbios_version", ""),
        errors={
            (name.removeprefix("ras/").removesuffix("_err_count"), kind): int(count)
            for name, text in files.items()
            if name.endswith("_err_count")
            for kind, count in re.findall(r"^(ue|ce): *(\d+)", text, re.MULTILINE)
        },
        unreserved=len(re.findall(r": *F *$", files.get("ras/gpu_vram_bad_pages", ""), re.MULTILINE)),
        indices=indices,
        busy=any(nodes[index].gpu_id in in_use for index in indices),
    )
