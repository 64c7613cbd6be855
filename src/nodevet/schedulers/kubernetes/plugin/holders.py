"""Finds out which pod holds which GPU, whichever plugin gave it out."""

import re
from collections.abc import Sequence

from nodevet.agent.handle import AgentHandle, InventoryGpu
from nodevet.model import PCI_ADDRESS, Subject
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin import kubelet
from nodevet.schedulers.kubernetes.plugin.offers import mig_resource

AMD_RESOURCES = ("amd.com/gpu", *(f"amd.com/{mode}px_" for mode in "sdtqc"))  # whole, or by partition mode


async def gpus_by_pod(handle: AgentHandle, options: KubernetesOptions) -> dict[tuple[str, str], set[str]]:
    """The subjects of each pod's GPUs, by its namespace and name. An id that fits no GPU is given as it is."""
    pods, inventory = await kubelet.list_pods(options.kubelet_dir), handle.gpus()
    gpus = inventory.gpus if inventory else []
    families = "nvidia.com/gpu", "nvidia.com/mig-", *AMD_RESOURCES, mig_resource(options, "")
    held: dict[tuple[str, str], set[str]] = {}
    for pod in pods:
        for devices in (devices for container in pod.containers for devices in container.devices):
            if devices.resource_name == options.resource or devices.resource_name.startswith(families):
                for name in devices.device_ids:
                    held.setdefault((pod.namespace, pod.name), set()).update(_subjects_of(name, gpus) or {name})
    return held


def _subjects_of(name: str, gpus: Sequence[InventoryGpu]) -> set[str]:
    """The GPUs that a device's id may mean. Two can share an index, when one of them is lost."""
    name = name.partition("::")[0].lower()
    if PCI_ADDRESS.fullmatch(name):  # as AMD's plugin names a GPU
        return {Subject.gpu(name)}
    if by_index := re.fullmatch(r"([0-9]{1,6})(:[0-9]+)?", name):
        return {gpu.subject for gpu in gpus if gpu.index == int(by_index[1])}
    name = name.replace("mig-gpu-", "gpu-").partition("/")[0]  # the old name of a MIG device: MIG-GPU-uuid/1/0
    return {gpu.subject for gpu in gpus if name in {gpu.uuid.lower(), *(p.uuid.lower() for p in gpu.layout.parts)}}
