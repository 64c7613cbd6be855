"""Tells which GPU a device plugin or a DRA driver means by a name. It never guesses."""

import re
from collections.abc import Iterable, Sequence

from nodevet.agent.handle import InventoryGpu
from nodevet.model import PCI_ADDRESS, Subject
from nodevet.schedulers.kubernetes.dra import Attributes, DraDevice

NVIDIA_DRIVER = "gpu.nvidia.com"
# As NVIDIA's and AMD's DRA drivers describe a GPU, or the GPU that a partition is of.
_UUIDS = "parentUUID", "uuid"
_ADDRESSES = "parentPciAddr", "pciAddr", "pciBusID", "pcieBusID"
_NUMBER = r"([0-9]{1,6})"


def find_gpu(name: str, gpus: Sequence[InventoryGpu]) -> str | None:
    """The subject of the GPU that a GPU plugin's device id means."""
    name = name.partition("::")[0].lower()
    if PCI_ADDRESS.fullmatch(name):  # as AMD's plugin names a GPU
        return Subject.gpu(name)
    if index := re.fullmatch(rf"{_NUMBER}(:[0-9]+)?", name):
        return _only(gpu for gpu in gpus if gpu.index == int(index[1]))
    if minor := re.fullmatch(rf"nvidia{_NUMBER}(/gi[0-9]+)?(/vgpu[0-9]+)?", name):  # GKE's, after /dev/nvidiaN
        return _only(gpu for gpu in gpus if gpu.layout.minor == int(minor[1]))
    return find_by_uuid(name, gpus)


def find_by_uuid(name: str, gpus: Sequence[InventoryGpu]) -> str | None:
    """The subject of the GPU that has this UUID, or a MIG device that has."""
    # The old name of a MIG device is MIG-GPU-uuid/1/0.
    name = name.partition("::")[0].lower().replace("mig-gpu-", "gpu-").partition("/")[0]
    return _only(gpu for gpu in gpus if name in {gpu.uuid.lower(), *(p.uuid.lower() for p in gpu.layout.parts)})


def find_published_gpu(device: DraDevice, attributes: Attributes, gpus: Sequence[InventoryGpu]) -> str | None:
    """The subject of the GPU that a DRA driver's device is, or is a part of, as its attributes tell."""
    for uuid in filter(None, map(attributes.get, _UUIDS)):
        if subject := find_by_uuid(uuid, gpus):
            return subject
    for subject in map(Subject.gpu, filter(None, map(attributes.get, _ADDRESSES))):
        if Subject.is_gpu(subject) and ("gpu" in device.driver or any(gpu.subject == subject for gpu in gpus)):
            return subject
    return None


def read_nvidia_name(name: str, gpus: Sequence[InventoryGpu]) -> set[str]:
    """The GPU that NVIDIA's DRA driver calls `gpu-3` or `gpu-3-mig-...`, and the name itself if a doubt is left.

    The number is the minor number of the device node. Until July 2025 it was the index.
    """
    if not (number := re.fullmatch(rf"gpu-{_NUMBER}(-mig-.*)?", name)):
        return {name}
    subject = find_gpu(f"nvidia{number[1]}", gpus)
    return {subject or name, subject if subject and subject == find_gpu(number[1], gpus) else name}


def _only(gpus: Iterable[InventoryGpu]) -> str | None:
    """Two GPUs can share a number, when one of them is lost. It then tells nothing."""
    subjects = {gpu.subject for gpu in gpus}
    return subjects.pop() if len(subjects) == 1 else None
