"""How much memory and CPU time this process may take, by its cgroups of either version."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodevet.host.loads.lists import parse_list

OWN_ROOT = Path("/")  # the limits are ours, wherever the host's root is


class Limits(NamedTuple):
    memory: float  # bytes that can be taken now, with no swapping and no OOM kill
    cpus: float  # the quota of CPU time, in CPUs
    memory_nodes: set[int]  # the NUMA nodes of our cpuset; empty if the kernel doesn't say


def read_limits() -> Limits:
    """Reads only files of the kernel that cannot block."""
    memory = _find_number(_read(OWN_ROOT / "proc/meminfo"), "MemAvailable:", 0) * 1024
    nodes = re.search(r"Mems_allowed_list:\s*(\S+)", _read(OWN_ROOT / "proc/self/status"))
    return Limits(
        min([memory, *map(_find_room, _list_cgroups("memory"))]),
        min(map(_find_quota, _list_cgroups("cpu")), default=math.inf),
        parse_list(nodes[1] if nodes else ""),
    )


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it. In a container, only the topmost of them may exist."""
    for line in _read(OWN_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, own = OWN_ROOT / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (top / each for each in (own, *own.parents))


def _find_room(cgroup: Path) -> float:
    limit = min(
        _read_number(cgroup / name, math.inf) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    )
    used = max(_read_number(cgroup / name, 0) for name in ("memory.current", "memory.usage_in_bytes"))
    statistics = _read(cgroup / "memory.stat")
    cache = max(_find_number(statistics, name, 0) for name in ("inactive_file", "total_inactive_file"))
    return max(limit - max(used - cache, 0), 0)


def _find_quota(cgroup: Path) -> float:
    words = (
        _read(cgroup / "cpu.max") or f"{_read(cgroup / 'cpu.cfs_quota_us')} {_read(cgroup / 'cpu.cfs_period_us')}"
    ).split()
    is_set = len(words) == 2 and all(word.isdecimal() and int(word) for word in words)
    return int(words[0]) / int(words[1]) if is_set else math.inf


def _find_number(text: str, name: str, default: float) -> float:
    return int(match[1]) if (match := re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)) else default


def _read_number(path: Path, default: float) -> float:
    return int(text) if (text := _read(path).strip()).isdecimal() else default


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
