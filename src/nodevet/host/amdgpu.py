"""AMD's GPUs, as the amdgpu driver shows them in sysfs."""

import re
from dataclasses import dataclass

from nodevet.host.view import Folder, Host
from nodevet.model import PCI_ADDRESS

_DETAILS = ("unique_id", "product_name", "serial_number", "vbios_version", "ras/*_err_count", "ras/gpu_vram_bad_pages")


@dataclass(frozen=True)
class AmdCard:
    address: str
    uuid: str
    product: str
    serial: str
    vbios: str
    errors: dict[tuple[str, str], int]  # by block, such as `umc`, and `ue` or `ce`; empty without RAS
    unreserved: int  # bad pages that the driver could not take out of use


async def cards(host: Host) -> list[AmdCard]:
    """In the order of their addresses. Asking would wake a card that sleeps, so that one has no details."""
    found = {}
    for folder in await host.folders("/sys/class/drm/card*/device", "vendor", "uevent", "power/runtime_status"):
        address = PCI_ADDRESS.fullmatch(folder.target.name) or re.search(
            r"(?<=PCI_SLOT_NAME=)\S+", folder.files.get("uevent", "")
        )
        if address and folder.number("vendor", 16) == 0x1002:
            if folder.files.get("power/runtime_status") != "suspended":
                path = f"/sys/class/drm/{folder.path.parent.name}/device"
                folder = next(iter(await host.folders(path, *_DETAILS)), folder)
            found[address[0]] = _card(address[0], folder)
    return [found[address] for address in sorted(found)]


def _card(address: str, folder: Folder) -> AmdCard:
    files = folder.files
    return AmdCard(
        address=address,
        uuid=f"GPU-{files['unique_id']}" if files.get("unique_id", "").strip("0") else "",  # as ROCm spells it
        product=files.get("product_name", ""),
        serial=files.get("serial_number", ""),
        vbios=files.get("vbios_version", ""),
        errors={
            (name.removeprefix("ras/").removesuffix("_err_count"), kind): int(count)
            for name, text in files.items()
            if name.endswith("_err_count")
            for kind, count in re.findall(r"^(ue|ce): *(\d+)", text, re.MULTILINE)
        },
        unreserved=len(re.findall(r": *F *$", files.get("ras/gpu_vram_bad_pages", ""), re.MULTILINE)),
    )
