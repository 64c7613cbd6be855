"""The keys of `[kubernetes]` that concern the kubelet."""

import re
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from nodevet.config import OptionError

MAX_REPLICAS = 128
_QUALIFIED = re.compile(r"[a-z0-9]([a-z0-9.-]{0,240}[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


class AllocateBy(StrEnum):
    """How a container is given its GPUs."""

    ENV = "env"
    DEVICE_NODES = "device_nodes"
    CDI = "cdi"


class PluginOptions(Struct, frozen=True, kw_only=True):
    device_plugin: bool = False
    resource: str = "nvidia.com/gpu"
    kubelet_dir: Path = Path("/var/lib/kubelet")
    allocate_by: tuple[AllocateBy, ...] = (AllocateBy.ENV,)
    cdi_kind: str = "nvidia.com/gpu"
    replicas: int = 1

    def __post_init__(self) -> None:
        for key in ("resource", "cdi_kind"):
            if not _QUALIFIED.fullmatch(value := getattr(self, key)):
                raise OptionError(key, f"{value!r} is not a domain and a name, such as nvidia.com/gpu")
        if "kubernetes.io/" in self.resource:
            raise OptionError("resource", "the domain kubernetes.io is reserved")
        if not self.allocate_by:
            raise OptionError("allocate_by", f"must name at least one of {', '.join(AllocateBy)}")
        if not 1 <= self.replicas <= MAX_REPLICAS:
            raise OptionError("replicas", f"must be from 1 to {MAX_REPLICAS}")
