"""The `[kubernetes]` table."""

import re
from pathlib import Path

from nodevet.config import Duration, OptionError
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions

_DOMAIN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_TAINT = re.compile(rf"((?=[^/]{{1,253}}/){_DOMAIN}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?")
_KUBERNETES_OWN = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node-role.kubernetes.io/")


class KubernetesOptions(PluginOptions, frozen=True, kw_only=True):
    kubeconfig: Path | None = None
    timeout: Duration = Duration(10)
    taint: str = "nodevet.io/unhealthy"
    pending_taint: str = "nodevet.io/pending"
    startup_taints: tuple[str, ...] = ()
    labels: bool = True
    gpu_operator: bool = True
    evict: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.timeout < 0.1:
            raise OptionError("timeout", "must be at least 0.1s")
        named = [("taint", self.taint), ("pending_taint", self.pending_taint)]
        for key, name in named + [("startup_taints", name) for name in self.startup_taints]:
            if len(name) > 317 or not _TAINT.fullmatch(name):
                raise OptionError(key, f"{name!r} is not a taint's key, such as nodevet.io/pending: no value or effect")
            if name.startswith(_KUBERNETES_OWN):
                raise OptionError(key, f"{name} belongs to Kubernetes itself")
