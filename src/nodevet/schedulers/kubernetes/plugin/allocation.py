"""Works out what a container is given, so that it sees its GPUs and no others."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.errors import BadInput
from nodevet.host import Host, Hung, file_probes
from nodevet.schedulers.kubernetes.options import AllocateBy, KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.offers import DeviceOffer

TIMEOUT = 5.0
_COMMON_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"


async def allocate(
    host: Host, options: KubernetesOptions, offers: Sequence[DeviceOffer]
) -> pb.ContainerAllocateResponse:
    uuids = list(dict.fromkeys(offer.uuid for offer in offers))
    # CUDA images set this to `all`, which NVIDIA's runtime would honour.
    visible = ",".join(uuids) if uuids and AllocateBy.ENV in options.allocate_by else "void"
    response = pb.ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": visible})
    if AllocateBy.CDI in options.allocate_by:
        response.cdi_devices.extend(pb.CDIDevice(name=f"{options.cdi_kind}={uuid}") for uuid in uuids)
    if AllocateBy.DEVICE_NODES in options.allocate_by:
        try:
            folder, names = await _find_device_nodes(host.within(TIMEOUT), offers)
        except Hung:
            raise BadInput(f"cannot look for NVIDIA's device nodes: no answer within {TIMEOUT:g}s") from None
        for name in names:
            response.devices.add(container_path=f"/dev/{name}", host_path=str(folder / name), permissions="rw")
    return response


async def _find_device_nodes(host: Host, offers: Sequence[DeviceOffer]) -> tuple[Path, list[str]]:
    """The host's folder of device nodes, and the names in it. A driver in a container keeps them under its root."""
    for folder in (host.root / "dev", await host.current_driver_root() / "dev"):
        if "nvidiactl" in (common := [name for name in _COMMON_NODES if await _exists(host, folder / name)]):
            break
    else:
        raise BadInput("there is no dev/nvidiactl under agent.root or agent.driver_root")
    minors = {}
    if any(offer.part for offer in offers):
        text = await host.probe(_MIG_MINORS, file_probes.read_text, host.path(_MIG_MINORS)) or ""
        minors = {words[0]: words[1] for words in map(str.split, text.splitlines()) if len(words) == 2}
    own = dict.fromkeys(name for offer in offers for name in _own_nodes(offer, minors))
    return "/" / (folder.relative_to(host.root) if folder.is_relative_to(host.root) else folder), [*common, *own]


def _own_nodes(offer: DeviceOffer, mig_minors: dict[str, str]) -> Iterator[str]:
    if (minor := offer.gpu.layout.minor) is None:
        raise BadInput(f"NVML has not told the device node of {offer.gpu.uuid}")
    yield f"nvidia{minor}"
    if part := offer.part:
        instance = f"gpu{minor}/gi{part.gpu_instance}"
        for right in (f"{instance}/access", f"{instance}/ci{part.compute_instance}/access"):
            if right not in mig_minors:
                raise BadInput(f"{_MIG_MINORS} does not list {right}, which {part.uuid} needs")
            yield f"nvidia-caps/nvidia-cap{mig_minors[right]}"


async def _exists(host: Host, path: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(await host.probe("NVIDIA's device nodes", file_probes.file_info, str(path)))
    return False
