"""The hub's records of GPUs: a line for each that sits in a node, and a history for the few that have a past."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from nodevet.api.insights import GpuFault, GpuHistory
from nodevet.hub.storage import RecordTable
from nodevet.model import Gpu, one_line

MAX_GPUS = 256  # of one node
# What firmware gives in place of a serial number, once all but letters and digits are removed.
_PLACEHOLDER = re.compile(
    r"|(0x)?(0+|f+)|na|none|null|unknown.*|not(su|sp|av|ap).*|default.*|tobefilled.*|0?1234567890?"
)
_USUAL = re.compile(r"GPU-(?!0{8})[0-9a-f-]{36}|1[0-9]{12}")  # NVIDIA's, which need no closer look


class SeatedGpu(NamedTuple):
    """A GPU in a slot."""

    subject: str
    uuid: str
    serial: str
    product: str

    @classmethod
    def of(cls, gpu: Gpu) -> "SeatedGpu":
        return cls(one_line(gpu.subject, 64), _identifier(gpu.uuid), _identifier(gpu.serial), one_line(gpu.product, 64))

    @property
    def id(self) -> str:
        """Tells it from the other GPUs of its board, which may have the same serial number."""
        return self.uuid or self.serial


class FormerGpu(Struct, frozen=True):
    """A GPU that has left a slot. Events name only the slot, and may arrive after its successor."""

    subject: str
    id: str
    until: datetime

    def as_seated(self) -> SeatedGpu:
        return SeatedGpu(self.subject, self.id, "", "")


class NodeGpus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The GPUs in one node. It outlasts `fleet forget`."""

    packed: str  # one string takes a fifth of the memory of as many records
    since: datetime  # for those with no history
    boot_id: str = ""  # of the latest boot in which the checks have looked at them
    unheard_since: datetime | None = None  # while the node is silent or forgotten
    forgotten: bool = False
    former: tuple[FormerGpu, ...] = ()

    @property
    def seated(self) -> list[SeatedGpu]:
        return [SeatedGpu(*line.split("\t")) for line in self.packed.split("\n") if line]


class GpuRecord(Struct, frozen=True, omit_defaults=True):
    history: GpuHistory
    aliases: tuple[str, ...] = ()  # its keys in `GPU_KEYS`
    without_event: tuple[GpuFault, ...] = ()  # seen in a verdict; the event that follows is no second fault


NODE_GPUS = RecordTable("node_gpus", NodeGpus)  # by node
GPU_RECORDS = RecordTable("gpu_records", GpuRecord)  # by the first `id` that the GPU had
GPU_KEYS = RecordTable("gpu_keys", str)  # by serial number or later UUID, the key in `GPU_RECORDS`


def pack(gpus: Iterable[SeatedGpu]) -> str:
    return "\n".join(map("\t".join, gpus))


def _identifier(text: str) -> str:
    """A serial number or a UUID; empty if it is only a placeholder, such as `N/A` or zeros."""
    if _USUAL.fullmatch(text):
        return text
    bare = re.sub(r"^gpu-|[^a-z0-9]", "", text[:256].lower())
    return "" if _PLACEHOLDER.fullmatch(bare) else one_line(text, 96)
