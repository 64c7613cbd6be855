"""Which GPU is which, and what is remembered of each."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet.checks import passed, skipped
from nodevet.checks.gpu.inventory import InventoryGpu, Layout
from nodevet.checks.notes import Notes
from nodevet.host.nvml import Reading
from nodevet.model import Device, Finding, Subject

NAMELESS = "gpu:index-"  # begins the subject of a GPU whose address nobody tells
MAX_VACATED = 32


class Known(Struct, omit_defaults=True):
    """The GPU that last answered in a slot."""

    device: Device
    boot_id: str = ""
    amd: bool = False
    links: int = 0  # the most NVLinks that it has had up
    action: int = 0  # the last recovery action read since this boot
    uncorrected: int | None = None  # the last count read since this boot
    flawless: bool = False  # every call has worked at some time
    erring_since: float | None = None
    complaints: list[str] = []  # the signals that were bad when they could last be read, since this boot
    layout: Layout | None = None


class Roster:
    """A view of the check's notes for one run, which `save` writes back."""

    def __init__(self, notes: Notes, boot_id: str) -> None:
        self.notes, self.boot_id = notes, boot_id
        self.known = msgspec.convert(notes.data.get("gpus", {}), dict[str, Known])
        self._vacated: list[str] = list(notes.data.get("vacated", ()))
        self._newcomers: list[str] = []  # their models

    def save(self) -> None:
        for key, value in (("gpus", self.known), ("vacated", self._vacated[-MAX_VACATED:])):
            if value or key in self.notes.data:
                self.notes.data[key] = msgspec.json.decode(msgspec.json.encode(value))

    def inventory(self) -> list[InventoryGpu]:
        """NVIDIA's GPUs, in the order of their slots."""
        return [
            InventoryGpu(subject, known.device.uuid, known.device.index, known.layout)
            for subject, known in sorted(self.known.items())
            if known.layout and known.device.uuid
        ]

    def meet(self, subject: str, device: Device, *, amd: bool = False) -> Known:
        """Notes that this GPU answers in this slot."""
        known = self.known.get(subject)
        if not known or (device.uuid and known.device.uuid not in ("", device.uuid)):
            if not known:
                self._newcomers.append(device.product)
            known = self.known[subject] = Known(device, self.boot_id, amd, links=known.links if known else 0)
            self.notes.rises.pop(subject, None)
        if subject not in self.notes.seen:  # an operator has accepted what it lost
            known.links, known.complaints = 0, []
        if self.boot_id and known.boot_id != self.boot_id:
            known.boot_id, known.action, known.complaints = self.boot_id, 0, []
            known.uncorrected = known.erring_since = None
        known.device = replace(known.device, **{key: value for key, value in asdict(device).items() if value != ""})
        self.notes.seen[subject] = ""
        return known

    def name(self, gpus: Sequence[Reading], on_the_bus: Collection[str]) -> dict[str, Reading]:
        """By subject. A lost GPU may not even tell its address: then its index does, or the slot that is left over."""
        subjects = {gpu.index: Subject.gpu(gpu.address) for gpu in gpus if gpu.address}
        earlier = {known.device.index: subject for subject, known in self.known.items() if not known.amd}
        shifted = any(earlier.get(index, subject) != subject for index, subject in subjects.items())
        for gpu in gpus:
            if not shifted and gpu.index in earlier and earlier[gpu.index] not in subjects.values():
                subjects.setdefault(gpu.index, earlier[gpu.index])
        nameless = [gpu.index for gpu in gpus if gpu.index not in subjects]
        for slots in (on_the_bus, earlier.values()):
            if len(left := sorted({*slots} - {*subjects.values()})) == len(nameless):
                subjects |= zip(nameless, left, strict=True)
                break
        return {subjects.get(gpu.index) or f"{NAMELESS}{gpu.index}": gpu for gpu in gpus}

    def device(self, subject: str, gpu: Reading) -> Device:
        """Of a GPU that NVML lists, and that doesn't answer."""
        if subject.startswith(NAMELESS):
            self.vacate(subject)
        known = self.known.get(subject)
        if known and gpu.uuid in ("", known.device.uuid):
            return replace(known.device, index=gpu.index)
        return Device(gpu.uuid, gpu.index)

    def has_moved(self, subject: str) -> bool:
        """Addresses can change at a boot, and a virtual machine may then get other GPUs of the same model."""
        gone = self.known[subject]
        others = [known.device.uuid for name, known in self.known.items() if name != subject]
        if gone.device.uuid and gone.device.uuid in others:
            return True
        if gone.device.product in self._newcomers and gone.boot_id != self.boot_id:
            self._newcomers.remove(gone.device.product)
            return True
        return False

    def vacate(self, subject: str) -> None:
        """No GPU is expected there any more."""
        self.known.pop(subject, None)
        self.notes.forget(subject)
        if subject not in self._vacated:
            self._vacated.append(subject)

    def farewells(self, reported: Collection[str]) -> Iterator[Finding]:
        """Lets the faults of vacated subjects clear, and takes those off the verdict's list of GPUs."""
        self._vacated = [subject for subject in self._vacated if subject not in self.known]
        for subject in self._vacated:
            if subject not in reported:
                yield from (passed(subject), skipped("no GPU is expected here any more", subject))


def called(subject: str, device: Device | None) -> str:
    """For a message: `GPU 3 (0000:3b:00)`."""
    if subject.startswith(NAMELESS):
        return f"GPU {subject.removeprefix(NAMELESS)}"
    address = subject.removeprefix("gpu:")
    return f"GPU {device.index} ({address})" if device and device.index is not None else f"GPU {address}"
