"""The error counts of the memory controllers."""

from msgspec import Struct

from nodevet.host.view import Host


class MemoryController(Struct, frozen=True):
    name: str
    corrected: int | None
    uncorrected: int | None


async def controllers(host: Host) -> list[MemoryController]:
    folders = await host.folders("/sys/devices/system/edac/mc/mc*", "ce_count", "ue_count")
    return [
        MemoryController(folder.path.name, folder.number("ce_count"), folder.number("ue_count")) for folder in folders
    ]
