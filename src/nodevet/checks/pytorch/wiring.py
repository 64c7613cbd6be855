"""How the GPUs are connected by design, so that only like connections are compared."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from nodevet.checks.active.gpus import TargetGpu
from nodevet.host import Host, pci
from nodevet.host.nvml.readings import NvmlPoll
from nodevet.host.view import Folder
from nodevet.model import Subject

_KFD_NODES = ("/sys/class/kfd/kfd/topology/nodes/*", "properties", "io_links/*/properties")
_XGMI = 11  # among the types of KFD's links


class GpuRoute(NamedTuple):
    """What lies between two devices. Of two routes, the greater is the faster by design."""

    speed: tuple[int, int]
    name: str
    direct: bool = False  # a link that joins only these two
    tolerance: float | None = None

    @property
    def is_pcie(self) -> bool:
        return self.speed[0] < 2


class GpuWiring(NamedTuple):
    cpus: Mapping[str, tuple[int, ...]]  # by subject: those that are near it, and that we may use
    uplinks: Mapping[str, str]  # by subject: its way to the host
    routes: Mapping[tuple[str, str], GpuRoute]
    uuids: Mapping[str, str]  # by subject: as CUDA or ROCm knows it


async def read_wiring(host: Host, gpus: Sequence[TargetGpu], poll: NvmlPoll) -> GpuWiring:
    folders = {}
    for gpu in gpus:
        slot = Subject.gpu(gpu.address).removeprefix("gpu:")
        for folder in await host.folders(f"/sys/bus/pci/devices/{slot}.0", "local_cpulist", "numa_node"):
            folders[gpu.subject] = folder
    paths = await pci.paths_at(host, {subject: folder.target for subject, folder in folders.items()})
    cpus = {subject: _find_usable(folder.files.get("local_cpulist", "")) for subject, folder in folders.items()}
    uplinks = {gpu.subject: _describe_uplink(paths.get(gpu.subject, []), bool(cpus.get(gpu.subject))) for gpu in gpus}
    fast, known = _read_kfd(await host.folders(*_KFD_NODES)) if gpus[0].amd else (_find_nvlinks(poll), {})
    uuids = {gpu.subject: known.get(gpu.subject, gpu.device.uuid) for gpu in gpus}
    nodes = await host.folders("/sys/devices/system/node/node*", "distance")
    routes = {
        (one.subject, other.subject): fast.get((Subject.gpu(one.address), Subject.gpu(other.address)))
        or _find_pcie_route(folders.get(one.subject), folders.get(other.subject), nodes)
        for one, other in permutations(gpus, 2)
    }
    return GpuWiring(cpus, uplinks, routes, uuids)


def _find_usable(cpulist: str) -> tuple[int, ...]:
    try:
        spans = [[int(end) for end in span.split("-")] for span in cpulist.split(",")]
    except ValueError:
        return ()
    return tuple(cpu for cpu in sorted(os.sched_getaffinity(0)) if any(span[0] <= cpu <= span[-1] for span in spans))


def _describe_uplink(links: Sequence[pci.PciLink], bound: bool) -> str:
    """What the slot allows, and not what the link has trained to: that difference is the fault to find."""
    width = min((link.possible for link in links if link.possible), default=0)
    speed = min((link.possible_speed for link in links if link.possible_speed), default=0)
    words = (f"x{width}" if width else "", f"{speed:g} GT/s" if speed else "", "" if bound else "not NUMA-bound")
    return " ".join(filter(None, words))


def _find_nvlinks(poll: NvmlPoll) -> dict[tuple[str, str], GpuRoute]:
    ends = {Subject.gpu(gpu.address): Counter(map(Subject.gpu, gpu.peers or ())) for gpu in poll.gpus}
    links = {Subject.gpu(gpu.address): gpu.links or 0 for gpu in poll.gpus}
    # A link that ends at no GPU ends at a switch. A virtual machine may not be told where.
    switched = {gpu for gpu, far in ends.items() if (links[gpu] or far) and not far.keys() & ends.keys()}
    routes = {}
    for one, other in permutations(ends, 2):
        if count := ends[one][other]:
            routes[one, other] = GpuRoute((2, count), f"{count} NVLinks", direct=True)
        elif {one, other} <= switched:
            routes[one, other] = GpuRoute((3, 0), "NVSwitch")
    return routes


def _read_properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ")[::2] for line in text.splitlines())
    return {name: int(value) for name, value in pairs if value.isdecimal()}


def _read_kfd(nodes: Sequence[Folder]) -> tuple[dict[tuple[str, str], GpuRoute], dict[str, str]]:
    """The xGMI links between AMD's GPUs, and the UUIDs that ROCm knows them by."""
    subjects, uuids, routes = {}, {}, {}
    for node in nodes:
        own = _read_properties(node.files.get("properties", ""))
        place = own.get("location_id", 0)
        subject = f"gpu:{own.get('domain', 0):04x}:{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}"
        subjects[node.path.name] = subject
        if "unique_id" in own:  # with 0, ROCm knows it by no UUID, whatever the card itself says
            uuids[subject] = f"GPU-{own['unique_id']:016x}" if own["unique_id"] else ""
    for node in nodes:
        for link in map(_read_properties, node.files.values()):
            if link.get("type") == _XGMI and (far := subjects.get(str(link.get("node_to")))):
                rate, weight = link.get("max_bandwidth", 0), link.get("weight", 0)  # the weight rises with the hops
                name = f"xGMI {rate} MB/s, weight {weight}"
                routes[subjects[node.path.name], far] = GpuRoute((2, rate - weight), name, direct=bool(rate))
    return routes, uuids


def _find_pcie_route(one: Folder | None, other: Folder | None, nodes: Sequence[Folder]) -> GpuRoute:
    tolerance = 0.25  # root complexes differ in ways that sysfs doesn't show
    if not (one and other):
        return GpuRoute((0, -256), "PCIe", tolerance=tolerance)
    if _find_root_port(one.target) == _find_root_port(other.target):
        return GpuRoute((1, 0), "PCIe switch", tolerance=tolerance)
    numbered = sorted((int(node.path.name[4:]), node) for node in nodes if node.path.name[4:].isdecimal())
    row = next((node.files.get("distance", "") for number, node in numbered if number == one.number("numa_node")), "")
    distances = dict(zip((number for number, _ in numbered), row.split(), strict=False))
    distance = int(distances.get(other.number("numa_node") or 0, 10))
    return GpuRoute((0, -distance), f"PCIe, NUMA distance {distance}", tolerance=tolerance)


def _find_root_port(device: Path) -> Path:
    return next((each for each in (device, *device.parents) if each.parent.name.startswith("pci")), device)
