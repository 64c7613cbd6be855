"""The names of those facts about a node that several modules know. The hub compares any other fact as text."""

from collections.abc import Mapping

# These three say which nodes are peers, and are not compared.
SYSTEM_MODEL, CPU_MODEL, GPU_ID = "system", "CPU model", "GPU id"
GPUS, GPU_WIDTH, DRIVER_VERSION, MEMORY = "GPUs", "GPU PCIe width", "driver", "memory"
VBIOS = "VBIOS"
GIB = " GiB"  # ends the value of `MEMORY`
# Begins the name of a table's digest. If the table names the node itself, a second digest follows after a space.
CONFIG = "config "
AGENT_CONFIG = f"{CONFIG}agent"  # every agent that tells its configuration has it
ABSENT = "absent"  # stands for the digest of a table that a node lacks
FEWEST_PEERS = 3  # for a majority
# Goes before a fact's name, for a text that names the devices which stand out in that fact. It is never compared.
DEVICES = "devices of "


def name_odd_devices(values: Mapping[str, str], usual: str | None = None) -> str:
    """Names the devices that lack the usual value, or else the commonest. Such as `mlx5_1, mlx5_2: 28.40`."""
    by_value: dict[str, list[str]] = {}
    for device, value in sorted(values.items()):
        by_value.setdefault(value, []).append(device)
    usual = usual or max(by_value, key=lambda value: len(by_value[value]), default="")
    return "; ".join(f"{', '.join(devices)}: {value}" for value, devices in by_value.items() if value != usual)
