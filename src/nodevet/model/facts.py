"""The names of those facts about a node that several modules know. The hub compares any other fact as text."""

# These three say which nodes are peers, and are not compared.
SYSTEM_MODEL, CPU_MODEL, GPU_ID = "system", "CPU model", "GPU id"
GPUS, GPU_WIDTH, DRIVER_VERSION, MEMORY = "GPUs", "GPU PCIe width", "driver", "memory"
GIB = " GiB"  # ends the value of `MEMORY`
# Begins the name of a table's digest. If the table names the node itself, a second digest follows after a space.
CONFIG = "config "
AGENT_CONFIG = f"{CONFIG}agent"  # every agent that tells its configuration has it
ABSENT = "absent"  # stands for the digest of a table that a node lacks
FEWEST_PEERS = 3  # for a majority
