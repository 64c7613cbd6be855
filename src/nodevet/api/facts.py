"""The names of the facts that an agent sends, and that mean something to the hub. It compares any other as text."""

# These three say which nodes are peers, and are not compared.
SYSTEM_MODEL, CPU_MODEL, GPU_ID = "system", "CPU model", "GPU id"
GPUS, DRIVER_VERSION, MEMORY = "GPUs", "driver", "memory"
GIB = " GiB"  # ends the value of `MEMORY`
# Begins the name of a table's digest. If the table names the node itself, a second digest follows after a space.
CONFIG = "config "
AGENT_CONFIG = f"{CONFIG}agent"  # every agent that tells its configuration has it
