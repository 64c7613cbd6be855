"""Finds the processes that have a GPU open. It runs in the probe child."""

import os

from nodevet.host.file_probes import read_text
from nodevet.host.process_probes import list_ids, read_stat


def find_holders(proc: str, address: str, agent: int) -> list[tuple[int, str, str]] | None:
    """The id, name and systemd unit of each, but for the agent's children. None if the driver doesn't know the GPU."""
    lines = (read_text(f"{proc}/driver/nvidia/gpus/{address}/information") or "").splitlines()
    minors = [line.partition(":")[2].strip() for line in lines if line.startswith("Device Minor")]
    if not minors:
        return None
    holders = []
    for pid in sorted(list_ids(proc)):
        stat = _has_open(f"{proc}/{pid}/fd", f"/dev/nvidia{minors[0]}") and read_stat(f"{proc}/{pid}")
        if stat and stat.parent != agent:
            holders.append((pid, stat.name.decode(errors="replace"), _unit(f"{proc}/{pid}")))
    return holders


def _has_open(folder: str, device: str) -> bool:
    try:
        descriptors = os.listdir(folder)
    except OSError:  # it has just ended, or is hidden
        return False
    for descriptor in descriptors:
        try:
            # A container's device may show under the container's root.
            if os.readlink(f"{folder}/{descriptor}").removesuffix(" (deleted)").endswith(device):
                return True
        except OSError:
            continue
    return False


def _unit(folder: str) -> str:
    groups = (line.rpartition("/")[2] for line in (read_text(f"{folder}/cgroup") or "").splitlines())
    return next((group for group in groups if group.endswith(".service")), "")
