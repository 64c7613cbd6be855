"""What a finding can be about, and the kinds of device that sit in slots."""

import re
from os import PathLike
from typing import NamedTuple

from nodevet.model.text import one_line

PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.[0-7])?")


class Abilities(NamedTuple):
    """What can be done with a subject. The policy asks this, and never what kind of thing the subject is."""

    allocatable: bool = False  # schedulers hand it out alone, so its fault stops only the work that uses it
    resettable: bool = False  # `repair.reset_command` can reset it, with no reboot
    identifiable: bool = False  # its check lists each slot with a UUID, which tells the device from its replacement


class DeviceKind(NamedTuple):
    """A kind of hardware that sits in slots. A device's subject is the kind's key, a colon, and the slot."""

    name: str  # for messages
    slot: re.Pattern[str]
    slot_help: str  # completes "give ..."
    abilities: Abilities = Abilities()


DEVICE_KINDS = {
    "gpu": DeviceKind(
        "GPU",
        PCI_ADDRESS,
        "its PCI address, as in gpu:0000:3b:00",
        Abilities(allocatable=True, resettable=True, identifiable=True),
    ),
    "ib": DeviceKind("InfiniBand port", re.compile(r".*"), "its adapter and number, as in ib:mlx5_0/1"),
}


class Subject:
    """Spells and reads subjects: the strings that say what a finding is about."""

    NODE = "node"

    @staticmethod
    def mount(path: str | PathLike[str]) -> str:
        return f"mount:{path}"

    @staticmethod
    def gpu(address: str) -> str:
        """The subject of the GPU in a PCI slot: both `00000000:3B:00.0` and `3b:00` give `gpu:0000:3b:00`."""
        match = PCI_ADDRESS.fullmatch(address.lower())
        if not match:
            return f"gpu:{address}"
        return f"gpu:{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}"

    @staticmethod
    def device_kind(subject: str) -> DeviceKind | None:
        """The kind of device that the subject is, or None if it names no slot of a known kind."""
        key, colon, slot = subject.partition(":")
        kind = DEVICE_KINDS.get(key)
        return kind if kind and colon and kind.slot.fullmatch(slot) else None

    @staticmethod
    def abilities(subject: str) -> Abilities:
        kind = Subject.device_kind(subject)
        return kind.abilities if kind else Abilities()

    @staticmethod
    def is_gpu(subject: str) -> bool:
        return Subject.device_kind(subject) is DEVICE_KINDS["gpu"]

    @staticmethod
    def parse(text: str) -> str:
        """The usual spelling of a subject that a person or a script wrote."""
        text = one_line(text)
        kind, colon, name = text.partition(":")
        return Subject.gpu(name) if colon and kind.lower() == "gpu" else text
