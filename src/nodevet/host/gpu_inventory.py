"""What a scheduler must know of NVIDIA's GPUs to hand them out. The check `gpu` stores it."""

from enum import StrEnum

from msgspec import Struct


class MigStrategy(StrEnum):
    NONE = "none"
    SINGLE = "single"
    MIXED = "mixed"


class MigDevice(Struct, frozen=True, omit_defaults=True):
    uuid: str
    profile: str
    gpu_instance: int | None = None
    compute_instance: int | None = None


class GpuLayout(Struct, frozen=True, omit_defaults=True):
    minor: int | None = None  # the N of /dev/nvidiaN
    numa: int | None = None
    peers: dict[str, int] = {}  # how many NVLinks lead to each GPU or switch, spelled as a subject
    mig: bool = False
    parts: tuple[MigDevice, ...] = ()

    @property
    def aliases(self) -> tuple[str, ...]:
        return *([] if self.minor is None else [f"nvidia{self.minor}"]), *(part.uuid for part in self.parts)


class InventoryGpu(Struct, frozen=True):
    """The GPU that last answered in a slot."""

    subject: str
    uuid: str
    index: int | None  # None while its driver doesn't list it
    layout: GpuLayout
