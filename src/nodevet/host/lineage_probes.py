"""Finds which processes descend from another. It runs in the probe child."""

from nodevet.host.process_probes import read_stat

_MAX_ANCESTORS = 64


def find_descendants(proc: str, pids: list[int], ancestor: int) -> list[int]:
    return [pid for pid in pids if _descends(proc, pid, ancestor)]


def _descends(proc: str, pid: int, ancestor: int) -> bool:
    for _ in range(_MAX_ANCESTORS):
        if not (stat := read_stat(f"{proc}/{pid}")):
            return False
        if (pid := stat.parent) == ancestor:
            return True
    return False
