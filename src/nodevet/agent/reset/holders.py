"""The processes that have a GPU open, and which of them a reset can cope with."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from nodevet.host import Host, Hung, holder_probes

PERSISTENCE_UNIT = "nvidia-persistenced.service"
# In the order of stopping: a reader goes before what it reads from.
MONITOR_UNITS = (
    *("nvsm.service", "nvsm-exporter.service", "nvsm-notifier.service", "nvsm-api-gateway.service"),
    *("nvsm-core.service", "nvsm-mqtt.service"),
    *("dcgm-exporter.service", "nvidia-dcgm-exporter.service", "nvidia-dcgm.service", "dcgm.service"),
)
# The kernel keeps 15 characters of a name.
_PERSISTENCE_DAEMON = "nvidia-persiste"
_MONITORS = ("nv-hostengine", "dcgm-exporter", "gpud")
_OPERATOR_CLIENTS = ("nvidia-device-p", "gpu-feature-dis")
_FABRIC = ("nv-fabricmanage", "nvidia-imex", "nvlsm")
SEARCH_TIMEOUT = 30.0  # seconds


class GpuHolder(NamedTuple):
    """A process that has the GPU open."""

    pid: int
    name: str
    unit: str  # empty if it is in no systemd service

    @property
    def is_monitor(self) -> bool:
        return self.name in _MONITORS or self.unit in MONITOR_UNITS

    @property
    def is_persistence_daemon(self) -> bool:
        return self.name == _PERSISTENCE_DAEMON

    @property
    def is_usual(self) -> bool:
        """Whether it is a client that we may get off the GPU, or runs the fabric, which is reset while it runs."""
        return self.is_monitor or self.is_persistence_daemon or self.name in (*_OPERATOR_CLIENTS, *_FABRIC)


async def find_holders(host: Host, address: str) -> list[GpuHolder] | None:
    """Who has the GPU open, or None if that can't be told."""
    try:
        found = await host.within(SEARCH_TIMEOUT).probe(
            f"the holders of {address}", holder_probes.find_holders, host.path("/proc"), address, os.getpid()
        )
    except (Hung, OSError):
        return None
    return None if found is None else [GpuHolder(*each) for each in found]


def describe_holders(holders: Sequence[GpuHolder]) -> str:
    """Names the first few, with those that we can't cope with first."""
    names = [f"{holder.name} (pid {holder.pid})" for holder in sorted(holders, key=lambda holder: holder.is_usual)]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
