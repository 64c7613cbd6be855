"""AMD's GPUs, as the amdgpu driver shows them in sysfs."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodevet.host import pci
from nodevet.host.view import Folder, Host
from nodevet.model import PCI_ADDRESS

_DETAILS = (
    *("device", "class", "unique_id", "product_name", "serial_number", "vbios_version", "mem_info_vram_total"),
    *("ras/*_err_count", "ras/aca_*", "ras/gpu_vram_bad_pages", "xgmi_num_links", "driver/module/version"),
    "revision",
    *("current_compute_partition", "current_memory_partition", "power_dpm_force_performance_level"),
    *("hwmon/*/power1_cap", "hwmon/*/power1_cap_default"),
)
_LOAD = (
    *("gpu_busy_percent", "hwmon/*/temp1_input", "hwmon/*/temp2_input", "hwmon/*/freq1_input"),
    *("hwmon/*/power1_input", "hwmon/*/power1_average"),
)
_KFD = "/sys/class/kfd/kfd"  # the part of the driver that ROCm computes through


class AmdCard(Struct, frozen=True):
    address: str
    uuid: str
    product: str
    serial: str
    vbios: str
    errors: dict[tuple[str, str], int]  # by block, such as `umc`, and `ue`, `ce` or `de`; empty without RAS
    unreserved: int  # bad pages that the driver could not take out of use
    indices: tuple[int, ...]  # as ROCR_VISIBLE_DEVICES counts: one for each partition, or none if ROCm can't use it
    unknown_to_rocm: bool  # KFD has other GPUs, hides none from us, and lacks this one
    pids: tuple[int, ...]  # of the processes that compute on it
    id: str  # the PCI device id and revision
    driver: str  # the version, which only AMD's own package tells
    memory: int  # bytes
    partitioning: str  # such as "SPX NPS1"
    xgmi_peers: int | None  # the GPUs that it has links to; how many links to each differs by design
    links: Sequence[pci.PciLink]  # of its own card; none for a display's, which gives up lanes when it is idle
    performance_level: str
    power_limit: int | None  # µW
    default_power_limit: int | None
    # These four are read only while the GPU is busy.
    temperature: int | None = None  # degrees C, at the junction if it tells that, and else at the edge
    sm_clock: int | None = None  # MHz, of its compute units
    utilization: int | None = None  # percent
    power: int | None = None  # µW that it draws

    @property
    def busy(self) -> bool:
        return bool(self.pids)


class _KfdNode(NamedTuple):
    """A GPU, or one partition of it, as ROCm sees it."""

    slot: str  # the PCI address without its function
    gpu_id: str


async def cards(host: Host) -> list[AmdCard]:
    """AMD's GPUs in the order of their addresses. One that sleeps has no details, as asking would wake it."""
    found, asleep, awake = {}, set(), {}
    for folder in await host.folders("/sys/class/drm/card*/device", "vendor", "uevent", "power/runtime_status"):
        uevent = folder.files.get("uevent", "")
        address = PCI_ADDRESS.fullmatch(folder.target.name) or re.search(r"(?<=PCI_SLOT_NAME=)\S+", uevent)
        if address and folder.number("vendor", 16) == 0x1002:
            if folder.files.get("power/runtime_status") == "suspended":
                asleep.add(address[0])
            else:
                path = awake[address[0]] = f"/sys/class/drm/{folder.path.parent.name}/device"
                folder = next(iter(await host.folders(path, *_DETAILS)), folder)
            found[address[0]] = folder
    if not found:
        return []
    # Without KFD nothing can compute, and the order of the bus stands in.
    nodes, complete = await _read_nodes(host)
    nodes = nodes or [_KfdNode(address.partition(".")[0], "") for address in sorted(found)]
    users = await _read_users(host, nodes)
    computing = {address: each.target for address, each in found.items() if each.files.get("class", "")[:6] != "0x0300"}
    paths = await pci.paths_at(host, {address: at for address, at in computing.items() if address not in asleep})
    listed = [_card(at, found[at], nodes, complete, users, paths.get(at, [])) for at in sorted(found)]
    return [
        await _with_load(host, card, awake[card.address]) if card.busy and card.address in awake else card
        for card in listed
    ]


async def _with_load(host: Host, card: AmdCard, path: str) -> AmdCard:
    for folder in await host.folders(path, *_LOAD):
        heat, hertz = _read_hwmon(folder, "temp2_input", "temp1_input"), _read_hwmon(folder, "freq1_input")
        card = replace(
            card,
            temperature=heat and heat // 1000,
            sm_clock=hertz and hertz // 10**6,
            utilization=folder.number("gpu_busy_percent"),
            power=_read_hwmon(folder, "power1_input", "power1_average"),
        )
    return card


def _read_hwmon(folder: Folder, *files: str) -> int | None:
    """The number in the first of these files that has one."""
    numbers = (folder.number(name) for file in files for name in folder.files if name.endswith(f"/{file}"))
    return next((number for number in numbers if number is not None), None)


async def _read_nodes(host: Host) -> tuple[list[_KfdNode], bool]:
    """The GPUs in ROCm's order, and whether that is all: a device cgroup hides some, from ROCm as from us."""
    nodes, folders = {}, await host.folders(f"{_KFD}/topology/nodes/*", "gpu_id", "properties")
    for folder in folders:
        values = {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", folder.files.get("properties", ""))}
        if values.get("simd_count") and folder.path.name.isdecimal():  # a CPU has none
            location = values.get("location_id", 0)  # the bus, the device, and in the last three bits the partition
            slot = f"{values.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
            nodes[int(folder.path.name)] = _KfdNode(slot, folder.files.get("gpu_id", ""))
    return [nodes[number] for number in sorted(nodes)], all(folder.files.get("properties") for folder in folders)


async def _read_users(host: Host, nodes: list[_KfdNode]) -> dict[int, set[str]]:
    """By process, the `gpu_id` of each node on which it has memory or a queue. A monitor opens KFD, but has neither."""
    users = {}
    for process in await host.folders(f"{_KFD}/proc/*", "vram_*", "queues/*/gpuid"):
        ids = {text for name, text in process.files.items() if name.startswith("queues/")}
        # An older kernel doesn't say which GPUs it uses.
        ids.update(node.gpu_id for node in nodes if process.number(f"vram_{node.gpu_id}") or not process.files)
        if process.path.name.isdecimal():
            users[int(process.path.name)] = ids
    return users


def _card(
    address: str,
    folder: Folder,
    nodes: list[_KfdNode],
    complete: bool,
    users: Mapping[int, set[str]],
    links: Sequence[pci.PciLink],
) -> AmdCard:
    indices = tuple(index for index, node in enumerate(nodes) if node.slot == address.partition(".")[0])
    files = folder.files
    errors = {
        (block[1] or block[2], kind): int(count)
        for name, text in files.items()
        if (block := re.fullmatch(r"ras/(?:(\w+)_err_count|aca_(\w+))", name))
        for kind, count in re.findall(r"^(ue|ce|de): *(\d+)", text, re.MULTILINE)
    }
    xgmi = re.findall(r"\b[0-9a-f]{2}\b", files.get("xgmi_num_links", ""))  # to each other GPU
    return AmdCard(
        address=address,
        uuid=f"GPU-{files['unique_id']}" if files.get("unique_id", "").strip("0") else "",  # as ROCm spells it
        product=files.get("product_name", ""),
        serial=files.get("serial_number", ""),
        vbios=files.get("vbios_version", ""),
        errors=errors,
        unreserved=len(re.findall(r": *F *$", files.get("ras/gpu_vram_bad_pages", ""), re.MULTILINE)),
        indices=indices,
        unknown_to_rocm=complete and bool(errors) and not indices,
        pids=tuple(pid for pid, ids in users.items() if any(nodes[index].gpu_id in ids for index in indices)),
        id=f"{files.get('device', '')} {files.get('revision', '')}",
        driver=files.get("driver/module/version", ""),
        memory=folder.number("mem_info_vram_total") or 0,
        partitioning=" ".join(files.get(f"current_{what}_partition", "") for what in ("compute", "memory")).strip(),
        xgmi_peers=sum(count != "00" for count in xgmi) if xgmi else None,
        links=[link for depth, link in enumerate(links) if not depth or link.vendor in pci.CARD_BRIDGES],
        performance_level=files.get("power_dpm_force_performance_level", ""),
        power_limit=_read_hwmon(folder, "power1_cap"),
        default_power_limit=_read_hwmon(folder, "power1_cap_default"),
    )
