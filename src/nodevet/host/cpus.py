"""The processors that are online, whatever this process's own cpuset, and their load."""

import re

from nodevet.host.view import Host, Unreadable

_CPUS = "/sys/devices/system/cpu"
_CORE, _SOCKET = "topology/thread_siblings_list", "topology/physical_package_id"


async def topology(host: Host) -> dict[str, int | None]:
    """The numbers of `sockets`, `cores` and `threads` that are online. One is None where the kernel doesn't say."""
    folders = await host.folders(f"{_CPUS}/cpu*", "online", _CORE, _SOCKET)
    # A CPU that can't be taken offline has no `online` file.
    cpus = [cpu for cpu in folders if cpu.path.name[3:].isdigit() and cpu.number("online") != 0]
    if not cpus:
        raise Unreadable(f"{host.path(_CPUS)} lists no CPU")

    def distinct(name: str) -> int | None:
        values = {cpu.files.get(name, "") for cpu in cpus}
        return None if values & {"", "-1"} else len(values)

    return {"sockets": distinct(_SOCKET), "cores": distinct(_CORE), "threads": len(cpus)}


async def as_listed(host: Host) -> tuple[int, int, int]:
    """Sockets, cores and threads by /proc/cpuinfo, where cores and threads are the last CPU's, times the sockets."""
    return host.read_once(_read_cpuinfo)


def _read_cpuinfo(host: Host) -> tuple[int, int, int]:
    text = "\n" + host.read("/proc/cpuinfo")

    def values(name: str) -> list[str]:
        return re.findall(rf"\n{name}[ \t]*:[ \t]*(\d+)", text)

    sockets, cores, siblings = len(set(values("physical id"))), values("cpu cores"), values("siblings")
    if sockets and cores and siblings:
        return sockets, sockets * int(cores[-1]), sockets * int(siblings[-1])
    if not (processors := len(values("processor"))):
        raise Unreadable(f"{host.path('/proc/cpuinfo')} lists no CPU")
    return sockets or processors, processors, processors


def online(host: Host) -> int:
    """The number of threads, from one read."""
    try:
        spans = [span.split("-") for span in host.read(f"{_CPUS}/online").split(",")]
        return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    except ValueError:
        raise Unreadable(f"{host.path(_CPUS)}/online is not a list of CPUs") from None


def load(host: Host) -> float:
    """The load average over five minutes."""
    try:
        return float(host.read("/proc/loadavg").split()[1])
    except (ValueError, IndexError):
        raise Unreadable(f"{host.path('/proc/loadavg')} gives no load") from None
