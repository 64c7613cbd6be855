"""The `[kubernetes]` table."""

import re
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from nodevet.config import Duration, OptionError

MAX_REPLICAS = 128
_QUALIFIED = re.compile(r"[a-z0-9]([a-z0-9.-]{0,240}[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_DOMAIN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_TAINT = re.compile(rf"((?=[^/]{{1,253}}/){_DOMAIN}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?")
_KUBERNETES_OWN = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node-role.kubernetes.io/")


def belongs_to_kubernetes(taint: str) -> bool:
    return taint.startswith(_KUBERNETES_OWN)


class AllocateBy(StrEnum):
    """How a container is given its GPUs."""

    ENV = "env"
    DEVICE_NODES = "device_nodes"
    CDI = "cdi"


class KubernetesOptions(Struct, frozen=True, kw_only=True):
    device_plugin: bool = False
    resource: str = "nvidia.com/gpu"
    kubelet_dir: Path = Path("/var/lib/kubelet")
    allocate_by: tuple[AllocateBy, ...] = (AllocateBy.ENV,)
    cdi_kind: str = "nvidia.com/gpu"
    replicas: int = 1
    kubeconfig: Path | None = None
    timeout: Duration = Duration(10)
    taint: str = "nodevet.io/unhealthy"
    pending_taint: str = "nodevet.io/pending"
    startup_taints: tuple[str, ...] = ()
    labels: bool = True
    gpu_operator: bool = True
    evict: bool = False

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
        if self.timeout < 0.1:
            raise OptionError("timeout", "must be at least 0.1s")
        named = [("taint", self.taint), ("pending_taint", self.pending_taint)]
        for key, name in named + [("startup_taints", name) for name in self.startup_taints]:
            if len(name) > 317 or not _TAINT.fullmatch(name):
                raise OptionError(key, f"{name!r} is not a taint's key, such as nodevet.io/pending: no value or effect")
            if belongs_to_kubernetes(name):
                raise OptionError(key, f"{name} belongs to Kubernetes itself")
