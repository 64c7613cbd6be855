"""Which GPUs a job has, as its environment tells. Every job's guard loads this, so it imports nothing."""


class JobGpus:
    """A job's GPUs, each by index, UUID, PCI address or device node. None means all of them.

    A cgroup renumbers `visible`, so Slurm's own numbers are kept in `on_node`, for an agent that sees the whole node.
    """

    def __init__(self, visible: list[str] | None = None, on_node: list[str] | None = None) -> None:
        self.visible = visible
        self.on_node = on_node

    @classmethod
    def from_environment(cls, environment: dict[str, str], devices: list[str]) -> "JobGpus":
        """`devices` are the names in the job's /dev. They count only if `has_device_nodes`."""
        get, visible, in_order = environment.get, None, False
        if has_device_nodes(environment):
            visible = [name for name in devices if name.startswith("nvidia") and name[6:].isdecimal()] or None
        for name in ("NVIDIA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            if not visible and (value := get(name, "").strip()).lower() not in ("", "all", "void"):
                visible, in_order = parse_list(value), name == "ROCR_VISIBLE_DEVICES"
        # HIP heeds either, so with both we can't tell which counts.
        if lists := [get(name, "") for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in environment]:
            chosen = list(dict.fromkeys(parse_list(",".join(lists)) or ()))
            visible = _narrow(visible, chosen, in_order) if visible else chosen
        return cls(visible, parse_list(get("SLURM_STEP_GPUS") or get("SLURM_JOB_GPUS") or None))

    @classmethod
    def from_options(cls, options: dict[str, str]) -> "JobGpus":
        """Reads the options of a request of the gate protocol."""
        return cls(parse_list(options.get("gpus")), parse_list(options.get("node_gpus")))

    def words(self) -> list[str]:
        """The words for a request of the gate protocol."""
        named = ("gpus", self.visible), ("node_gpus", self.on_node)
        return [f"{key}={','.join(gpus)}" for key, gpus in named if gpus is not None]

    def as_seen(self, confined: bool) -> list[str] | None:
        """The GPUs as an agent names them. A `confined` one sees only its own allocation."""
        return self.visible if confined or self.on_node is None else self.on_node


def has_device_nodes(environment: dict[str, str]) -> bool:
    """Whether this is a container that got its GPUs through CDI or as device nodes, so that no variable names them."""
    return environment.get("NVIDIA_VISIBLE_DEVICES") == "void"


def parse_list(text: str | None) -> list[str] | None:
    """The names in a list such as `0,1`. The usual words for no GPU give an empty list."""
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    return [name for name in names if name.lower() not in ("", "-1", "none", "nodevfiles")]


def _narrow(given: list[str], chosen: list[str], in_order: bool) -> list[str]:
    """The GPUs that CUDA or HIP chooses among those that the job was given. Its numbers count within those."""
    if not any(name.isdecimal() for name in chosen):
        return chosen
    if not in_order:  # NVIDIA's containers number them along the PCI bus, which UUIDs don't show
        if not all(name.isdecimal() for name in given):
            return given
        given = sorted(given, key=lambda name: (len(name), name))
    by_number = {str(number): name for number, name in enumerate(given)}
    return [by_number[name] for name in chosen] if by_number.keys() >= set(chosen) else given
