"""Finds a mount and compares it with what is asked of it, for the kind `mount` and for NHC's `check_fs_mount`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nodevet.host import mounts
from nodevet.host.view import Host


class MountRequirement(NamedTuple):
    """One thing that is asked of a mount."""

    aspect: str  # type, source or options
    expected: str
    fits: Callable[[mounts.MountEntry], bool]


async def inspect_mount(
    host: Host, path: str, requirements: Iterable[MountRequirement], *, alive: bool
) -> tuple[mounts.MountEntry | None, list[MountRequirement]]:
    """Finds the mount at `path`, or its automounter, and the requirements that it doesn't meet.

    With `alive`, the file system is asked too, which raises `Hung`, or `OSError` if it is stale.
    """
    mount = await _find(host, path, alive)
    return mount, [requirement for requirement in requirements if mount and not requirement.fits(mount)]


async def _find(host: Host, path: str, alive: bool) -> mounts.MountEntry | None:
    holder = await mounts.find_mount(host, path)
    listed = holder if holder and holder.path == path else None
    if not alive:
        return holder if holder and holder.type == "autofs" else listed
    try:
        real = (await mounts.usage(host, path)).path
    except (FileNotFoundError, NotADirectoryError):
        if listed and listed.type != "autofs":
            raise  # mounted, but not where we can reach it
        return None
    if listed and listed.type != "autofs":
        return listed
    # A symbolic link, or the asking has just mounted it.
    mount = (await mounts.table(host.new_round())).get(real)
    unmounted = mount and mount.type == "autofs" and "indirect" not in mount.options
    return None if unmounted else mount
