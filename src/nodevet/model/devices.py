"""The devices that sit in slots."""

from msgspec import Struct


class Device(Struct, frozen=True):
    """The hardware that sits in a subject's slot."""

    uuid: str
    index: int | None = None
    product: str = ""
    serial: str = ""
    slot: str = ""  # as the chassis or the board labels it
    vbios: str = ""
    aliases: tuple[str, ...] = ()  # other names that a job may have for it: its device node, its MIG devices
