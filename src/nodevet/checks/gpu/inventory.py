"""The facts that a device plugin needs about NVIDIA's GPUs. They are stored, and so outlast a GPU's loss."""

from collections import Counter

from msgspec import Struct

from nodevet.checks.gpu.labels import profile
from nodevet.host.nvml import GpuReading
from nodevet.model import Subject


class Part(Struct, frozen=True, omit_defaults=True):
    """A MIG device."""

    uuid: str
    profile: str
    gpu_instance: int | None = None
    compute_instance: int | None = None


class Layout(Struct, frozen=True, omit_defaults=True):
    minor: int | None = None  # the N of /dev/nvidiaN
    numa: int | None = None
    peers: dict[str, int] = {}  # how many NVLinks lead to each GPU or switch, spelled as a subject
    mig: bool = False
    parts: tuple[Part, ...] = ()


class InventoryGpu(Struct, frozen=True):
    """The GPU that last answered in a slot."""

    subject: str
    uuid: str
    index: int | None  # None while its driver doesn't list it
    layout: Layout


def update_layout(old: Layout, gpu: GpuReading, numa: int | None) -> Layout:
    """A GPU's layout after a poll. What the poll could not tell stays as it was."""
    parts = tuple(Part(p.uuid, profile(p), p.gpu_instance, p.compute_instance) for p in gpu.slices if p.uuid)
    unsure = any("Mig" in call for call in gpu.errors) or len(parts) < len(gpu.slices)
    return Layout(
        minor=old.minor if gpu.minor is None else gpu.minor,
        numa=old.numa if numa is None else numa,
        peers=old.peers if gpu.peers is None else dict(Counter(map(Subject.gpu, gpu.peers))),
        mig=old.mig if unsure else bool(gpu.mig),
        parts=old.parts if unsure else parts,
    )
