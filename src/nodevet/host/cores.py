"""The cores that this process may run on, and the NUMA nodes that they lie in."""

import os
import re
from typing import NamedTuple

from nodevet.host import file_probes
from nodevet.host.loads.lists import parse_list
from nodevet.host.view import Folder, Host

_CPUS = "/sys/devices/system/cpu"
_THREADS, _SOCKET = "topology/thread_siblings_list", "topology/physical_package_id"
_TOP_CLOCK, _BASE_CLOCK, _CAPACITY = "cpufreq/cpuinfo_max_freq", "cpufreq/base_frequency", "cpu_capacity"
_CACHE_FILES = [f"cache/index{level}/{name}" for level in (2, 3) for name in ("size", "shared_cpu_list")]


class Core(NamedTuple):
    cpu: int  # the first of its threads that we may use
    socket: int
    design: str  # what tells the fast cores of a hybrid processor from the small ones
    caches: frozenset[tuple[str, int]]  # its large caches: a name that all their cores share, and the bytes


class NumaNode(NamedTuple):
    number: int
    cores: list[Core]  # that we may use
    total: int | None  # bytes
    available: int | None  # bytes that are free, or hold only page cache


async def list_cores(host: Host) -> list[Core]:
    """The cores of our cpuset, once each, however many threads they have."""
    names = _THREADS, _SOCKET, _TOP_CLOCK, _BASE_CLOCK, _CAPACITY, *_CACHE_FILES
    folders = {folder.path.name: folder for folder in await host.folders(f"{_CPUS}/cpu*", *names)}
    small = {cpu for each in await host.folders("/sys/devices/cpu_atom", "cpus") for cpu in _listed(each, "cpus")}
    cores: dict[object, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        if folder := folders.get(f"cpu{cpu}"):
            core = Core(cpu, max(folder.number(_SOCKET) or 0, 0), _describe(folder, cpu in small), _list_caches(folder))
        else:  # a sandbox may have no sysfs
            core = Core(cpu, 0, "", frozenset())
        cores.setdefault((folder and folder.files.get(_THREADS)) or cpu, core)
    return list(cores.values())


def _describe(cpu: Folder, is_small: bool) -> str:
    clocks = "/".join(str(khz // 1000) for name in (_BASE_CLOCK, _TOP_CLOCK) if (khz := cpu.number(name)))
    capacity = cpu.number(_CAPACITY)
    parts = "E core" * is_small, clocks and f"{clocks} MHz", f"capacity {capacity}" * (capacity not in (None, 1024))
    return " ".join(filter(None, parts))


def _list_caches(cpu: Folder) -> frozenset[tuple[str, int]]:
    sizes = {name: text.removesuffix("K") for name, text in cpu.files.items() if name.endswith("/size")}
    return frozenset(
        (f"{name} {cpu.files.get(name.replace('size', 'shared_cpu_list'))}", int(kib) << 10)
        for name, kib in sizes.items()
        if kib.isdecimal()
    )


def _listed(folder: Folder, name: str) -> set[int]:
    return parse_list(folder.files.get(name, ""))


async def list_numa_nodes(host: Host) -> list[NumaNode]:
    """All NUMA nodes, also those with no memory or none of our cores. A kernel that knows none has one."""
    cores, nodes = await list_cores(host), []
    for folder in await host.folders("/sys/devices/system/node/node*", "cpulist", "meminfo"):
        if (number := folder.path.name.removeprefix("node")).isdecimal():
            cpus = _listed(folder, "cpulist")
            sizes = {
                name: int(kib) << 10 for name, kib in re.findall(r"(\S+):\s+(\d+) kB", folder.files.get("meminfo", ""))
            }
            free = sum(sizes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)")) if sizes else None
            nodes.append(
                NumaNode(int(number), [each for each in cores if each.cpu in cpus], sizes.get("MemTotal"), free)
            )
    return sorted(nodes) or [NumaNode(0, cores, None, None)]


async def read_model(host: Host) -> str:
    """The processor's name, or on Arm its part number."""
    text = await host.probe("/proc/cpuinfo", file_probes.read_text, host.path("/proc/cpuinfo")) or ""
    match = re.search(r"^(?:model name|CPU part|cpu)\s*:(.*)", text, re.MULTILINE)
    return " ".join(match[1].split()) if match else ""


async def is_virtual_machine(host: Host) -> bool:
    """Whether a hypervisor lies under us, which may share cores, memory channels and drives with other guests."""
    paths = [
        host.path(path)
        for path in (
            "/proc/cpuinfo",
            "/sys/hypervisor/type",
            "/sys/class/dmi/id/sys_vendor",
            "/sys/class/dmi/id/product_name",
        )
    ]
    cpuinfo, xen, vendor, product = (text or "" for text in await host.probe("hypervisor", file_probes.read_all, paths))
    # Arm has no flag for it. Amazon's machines with no hypervisor have `metal` in their names.
    is_cloud = re.search(r"QEMU|KVM|VMware|Virtual|Amazon EC2|Google|OpenStack", f"{vendor} {product}")
    return bool(
        re.search(r"^flags.* hypervisor\b", cpuinfo, re.MULTILINE) or xen or (is_cloud and "metal" not in product)
    )


async def has_battery(host: Host) -> bool:
    """Whether it is a laptop, whose speed follows its charger and its power profile."""
    return bool(await host.folders("/sys/class/power_supply/BAT*"))
