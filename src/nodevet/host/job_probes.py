"""Tells by its ancestors whether a process is part of a job. It can run in the probe child."""

import os

from nodevet.host.file_probes import read_bytes
from nodevet.host.guard_probes import find_arguments
from nodevet.host.process_probes import read_stat

_MAX_ANCESTORS = 64


def is_guarded(pid: int) -> bool:
    """Whether it runs under `nodevet run`, `hq guard` or `ray worker`. The first sets no variable for its job."""
    for ancestor, name in _list_ancestors(pid):
        if name.startswith((b"nodevet", b"python")):
            try:
                words = find_arguments(os.fsdecode(read_bytes(f"/proc/{ancestor}/cmdline", 65536)).split("\0")) or []
            except OSError:  # it has just ended
                continue
            if words[:1] == ["run"] or words[:2] in (["hq", "guard"], ["ray", "worker"]):
                return True
    return False


def is_in_job(pid: int, marks: list[str]) -> bool:
    """Whether it is guarded, or has one of the variables `marks`. `sudo` drops those, so a Slurm step counts too."""
    if is_guarded(pid) or (marks and any(name == b"slurmstepd" for _, name in _list_ancestors(pid))):
        return True
    variables = read_bytes(f"/proc/{pid}/environ").split(b"\0") if marks else []
    return any(os.fsdecode(each.partition(b"=")[0]) in marks for each in variables)


def _list_ancestors(pid: int) -> list[tuple[int, bytes]]:
    found: list[tuple[int, bytes]] = []
    stat = read_stat(f"/proc/{pid}")
    while stat and len(found) < _MAX_ANCESTORS and (stat := read_stat(f"/proc/{(pid := stat.parent)}")):
        found.append((pid, stat.name))
    return found
