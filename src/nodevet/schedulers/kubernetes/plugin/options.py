"""The keys of `[kubernetes]` that concern the kubelet."""

from pathlib import Path

from msgspec import Struct


class PluginOptions(Struct, frozen=True, kw_only=True):
    device_plugin: bool = False
    resource: str = "nvidia.com/gpu"
    kubelet_dir: Path = Path("/var/lib/kubelet")

    def __post_init__(self) -> None:
        pass
