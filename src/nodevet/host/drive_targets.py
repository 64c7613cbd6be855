"""The local drives that a test can load, and the folders in which a file would lie on each."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from nodevet.host import drives, file_probes, mounts
from nodevet.host.drives import DriveInfo
from nodevet.host.view import Host

_OTHER_DISKS = re.compile(r"x?vd[a-z]+")  # of hypervisors; they tell no health, so `drives` leaves them out
_EMULATED = re.compile(r"QEMU|VMware")
_FILE_SYSTEMS = mounts.DISK_TYPES - {"vfat"}  # which has no unnamed files
MAX_FOLDERS = 64  # for each drive


class DriveTarget(NamedTuple):
    """A drive, or an array or a volume that spans several."""

    drive: DriveInfo
    block: str  # the block device whose traffic is counted
    may_read: bool  # the block device itself
    size: int
    rotational: bool
    virtual: bool
    folders: list[tuple[str, str]]  # a mount point, and a folder below it


async def list_targets(host: Host) -> list[DriveTarget]:
    found = await drives.list_drives(host)
    others = [each.path.name for each in await host.folders("/sys/block/*") if _OTHER_DISKS.fullmatch(each.path.name)]
    found += [DriveInfo(name=name, protocol="", blocks=(name,)) for name in others]
    paths: dict[str, DriveInfo] = {}
    for drive in sorted(found, key=lambda drive: drive.stopped):  # one path to each
        paths.setdefault(drive.identity or drive.name, drive)
    if not paths:
        return []
    local = {block: drive for drive in found for block in drive.blocks}
    folders: dict[str, list[tuple[str, str]]] = {drive.name: [] for drive in paths.values()}
    spanning: dict[str, DriveInfo] = {}
    for mount, below in (await _list_writable(host)).items():
        top, bottom = await _find_blocks(host, mount)
        if not bottom or not bottom <= local.keys():  # it may lie on iSCSI, on a loop device or in memory
            continue
        if len(names := {local[block].name for block in bottom}) > 1:
            model = " + ".join(sorted({local[block].model or "Virtual" for block in bottom}))
            spanning[top] = DriveInfo(name=top, protocol="", blocks=(top,), model=f"{len(names)} of {model}")
        folders.setdefault(top if len(names) > 1 else min(names), []).extend((mount.path, each) for each in below)
    # Where its members can be read, each is tested by itself.
    arrays = [] if not spanning or await _may_read_all(host, local) else spanning.values()
    return [await _make_target(host, each, folders[each.name]) for each in (*paths.values(), *arrays)]


async def _may_read_all(host: Host, blocks: Iterable[str]) -> bool:
    paths = [host.path(f"/dev/{block}") for block in blocks]
    return all(["r" in await host.probe(path, file_probes.shell_tests, path, "r") for path in paths])


async def _make_target(host: Host, drive: DriveInfo, folders: list[tuple[str, str]]) -> DriveTarget:
    found = [
        each for name in drive.blocks for each in await host.folders(f"/sys/block/{name}", "size", "queue/rotational")
    ]
    block = max(found, key=lambda each: each.number("size") or 0, default=None)  # of a controller's namespaces
    return DriveTarget(
        drive=drive,
        block=block.path.name if block else "",
        may_read=bool(block) and await _may_read_all(host, drive.blocks),
        size=(block.number("size") or 0) * 512 if block else 0,
        rotational=bool(block and block.number("queue/rotational")),
        virtual=drive.virtual or bool(_OTHER_DISKS.fullmatch(drive.name) or _EMULATED.search(drive.model)),
        folders=folders[:MAX_FOLDERS],
    )


async def _list_writable(host: Host) -> dict[mounts.MountEntry, list[str]]:
    """The mounts that could take a file, each with the folders below it that a user is likeliest to have."""
    table = (await mounts.table(host)).values()
    usable = [each for each in table if each.type in _FILE_SYSTEMS and "rw" in each.options and not each.personal]
    below: dict[mounts.MountEntry, list[str]] = {mount: [] for mount in usable}
    wanted = [os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp"]
    wanted += [f"{mount.path}/{name}" for mount in usable for name in ("", "tmp", os.environ.get("USER", ""))]
    wanted.append(os.environ.get("HOME", ""))
    with contextlib.suppress(OSError):
        wanted.append(os.getcwd())
    for path in dict.fromkeys(os.path.normpath("/" + path.lstrip("/")) for path in wanted if path.startswith("/")):
        if (mount := await mounts.find_mount(host, path)) and mount in below:
            below[mount].append(str(PurePosixPath(path).relative_to(mount.path)))
    return below


async def _find_blocks(host: Host, mount: mounts.MountEntry) -> tuple[str, set[str]]:
    """The block device that a file system is on, and the whole disks under that."""
    # Btrfs makes up a device number, so only its source tells.
    for path in (f"/sys/dev/block/{mount.device or 'none'}", f"/sys/class/block/{os.path.basename(mount.source)}"):
        for folder in await host.folders(path):
            return folder.target.name, await _find_disks(host, "/" + os.path.relpath(folder.target, host.root))
    return "", set()


async def _find_disks(host: Host, folder: str) -> set[str]:
    if await host.folders(f"{folder}/partition"):
        folder = os.path.dirname(folder)
    members = ["/" + os.path.relpath(each.target, host.root) for each in await host.folders(f"{folder}/slaves/*")]
    return {disk for member in members for disk in await _find_disks(host, member)} or {os.path.basename(folder)}
