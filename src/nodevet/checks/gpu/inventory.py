"""Works out a GPU's layout from a poll. The layout is stored, and so outlasts the GPU's loss."""

from collections import Counter

from nodevet.checks.gpu.labels import profile
from nodevet.host.gpu_inventory import GpuLayout, MigDevice
from nodevet.host.nvml import GpuReading
from nodevet.model import Subject


def update_layout(old: GpuLayout, gpu: GpuReading, numa: int | None) -> GpuLayout:
    """A GPU's layout after a poll. What the poll could not tell stays as it was."""
    parts = tuple(MigDevice(p.uuid, profile(p), p.gpu_instance, p.compute_instance) for p in gpu.slices if p.uuid)
    unsure = any("Mig" in call for call in gpu.errors) or len(parts) < len(gpu.slices)
    return GpuLayout(
        minor=old.minor if gpu.minor is None else gpu.minor,
        numa=old.numa if numa is None else numa,
        peers=old.peers if gpu.peers is None else dict(Counter(map(Subject.gpu, gpu.peers))),
        mig=old.mig if unsure else bool(gpu.mig),
        parts=old.parts if unsure else parts,
    )
