"""The `[kubernetes]` table."""

import re
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from nodevet.config import Duration, OptionError
from nodevet.schedulers.kubernetes.objects import CONDITION

MAX_REPLICAS = 128
LONGEST_PEER_MARK = 24 * 3600  # seconds
_QUALIFIED = re.compile(r"[a-z0-9]([a-z0-9.-]{0,240}[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_DOMAIN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_TAINT = re.compile(rf"((?=[^/]{{1,253}}/){_DOMAIN}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?")
_KUBERNETES_OWN = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node-role.kubernetes.io/")
_KUBERNETES_CONDITIONS = ("Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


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
    dra_only: bool = False
    kubeconfig: Path | None = None
    timeout: Duration = Duration(10)
    taint: str = "nodevet.io/unhealthy"
    pending_taint: str = "nodevet.io/pending"
    startup_taints: tuple[str, ...] = ()
    labels: bool = True
    gpu_operator: bool = True
    evict: bool = False
    mark_pods: bool = False
    mark_peers: bool = True
    mark_peers_for: Duration = Duration(35 * 60)  # the longest usual timeout of a collective
    replace_condition: str = ""
    replace_status: bool | str = "False"
    replace_reason: str = ""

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
        if self.dra_only and self.device_plugin:
            raise OptionError("dra_only", "can't be on with device_plugin, whose GPUs no device taint holds back")
        if self.timeout < 0.1:
            raise OptionError("timeout", "must be at least 0.1s")
        if not 5 <= self.mark_peers_for <= LONGEST_PEER_MARK:
            raise OptionError("mark_peers_for", "must be from 5s to 24h; to mark no peers, set mark_peers = false")
        named = [("taint", self.taint), ("pending_taint", self.pending_taint)]
        for key, name in named + [("startup_taints", name) for name in self.startup_taints]:
            if len(name) > 317 or not _TAINT.fullmatch(name):
                raise OptionError(key, f"{name!r} is not a taint's key, such as nodevet.io/pending: no value or effect")
            if belongs_to_kubernetes(name):
                raise OptionError(key, f"{name} belongs to Kubernetes itself")
        self._check_replace_condition()

    @property
    def marks_pods(self) -> bool:
        return self.evict or self.mark_pods

    @property
    def status_to_replace(self) -> str:
        """`replace_status` as Kubernetes spells it."""
        return str(self.replace_status).strip().capitalize()

    def _check_replace_condition(self) -> None:
        name = self.replace_condition
        if name and not _TAINT.fullmatch(name):  # the same grammar
            raise OptionError(
                "replace_condition", f"{name!r} is not a condition's type, such as AcceleratedHardwareReady"
            )
        if name in _KUBERNETES_CONDITIONS:
            raise OptionError("replace_condition", f"{name} belongs to Kubernetes itself")
        if name == CONDITION:
            raise OptionError(
                "replace_condition", f"{name} also shows faults that no replacement mends; choose another"
            )
        if self.status_to_replace not in ("False", "True"):
            raise OptionError("replace_status", 'must be "False" or "True"')
        if self.replace_reason and not re.fullmatch(r"[A-Za-z]\w{0,127}", self.replace_reason, re.ASCII):
            raise OptionError("replace_reason", f"{self.replace_reason!r} is not one word, such as NvidiaXID79Error")
        if self.replace_reason and not name:
            raise OptionError("replace_reason", "needs replace_condition")
