import asyncio
import errno
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.checks import Check, Findings, HostPath, failed, passed
from nodevet.checks.storage import judge_path
from nodevet.config import OptionError
from nodevet.host import Host, mounts
from nodevet.model import Finding, Subject


class MountRequirement(NamedTuple):
    """One thing that is asked of a mount, by this kind or by NHC's `check_fs_mount`."""

    aspect: str  # type, source or options
    expected: str
    fits: Callable[[mounts.MountEntry], bool]


class Mount(Check, tag="mount"):
    """A file system is mounted as expected, and answers. An automounted path is mounted by asking.

    Without `path`, it asks each network file system that is mounted now, except users', pods' and automounted ones.
    It leaves a mount to a `mount` check of its own, unless that is `deep`, only observes, or has `alive = false`.

    Codes: `mount-missing`, `mount-hung`, `mount-stale`, `mount-type`, `mount-source`, `mount-options`,
    `mount-unwritable`.
    """

    path: HostPath | None = None
    """The mount point."""
    type: tuple[str, ...] = ()
    """The type, or several that will do. `nfs` also matches `nfs4`."""
    source: str = ""
    """The device or export."""
    options: tuple[str, ...] = ()
    """Mount options that must all be set, such as `rw`."""
    alive: bool = True
    """Asks the file system. With `false`, only the mount table is read, and a hung or stale mount passes."""
    write: bool = False
    """Also writes, syncs and removes a small file."""
    write_in: HostPath | None = None
    """Makes that write probe in this folder, and not in `path`."""
    groups: tuple[str, ...] = ("storage",)

    def __post_init__(self) -> None:
        if not self.path and (self.type or self.source or self.options or self.write or self.write_in):
            raise OptionError("path", "this key is required with type, source, options or write")

    async def run(self, host: Host) -> Findings:
        table = await mounts.table(host)
        found = [path for path, mount in table.items() if mount.network and not (mount.personal or mount.automounted)]
        paths = [self.path] if self.path else self._unclaimed(found)
        findings = await asyncio.gather(*(judge_path(self, host, path, self._judge) for path in paths))
        nothing = "each network file system has a check of its own" if found else "no network file system is mounted"
        return findings or passed(Subject.NODE, nothing)

    def _unclaimed(self, paths: list[str]) -> list[str]:
        """The mount points that have no check of their own."""
        claimed: set[str] = set()
        for other in self.neighbours:
            if isinstance(other, Mount) and other.path and other.alive and not other.deep:
                claimed.update((other.path, *other._resolved_path) if self.observes or not other.observes else ())
        return [path for path in paths if path not in claimed]

    @cached_property
    def _resolved_path(self) -> list[str]:
        """The mount point that `path` last led to, which differs for a symbolic link."""
        return []

    async def _judge(self, host: Host, path: str) -> Finding:
        subject = Subject.mount(path)
        mount, unmet = await inspect_mount(host, path, self._requirements(), alive=self.alive)
        self._resolved_path[:] = [mount.path] if mount else []
        if not mount:
            network = any(mounts.is_network(kind.lower()) for kind in self.type)
            return replace(failed(subject, "mount-missing", f"{path} is not mounted"), shared=network)
        if mount.type == "autofs":
            return passed(subject, f"{path} is served by the automounter")
        if unmet:
            lacking = [option for option in self.options if option not in mount.options]
            how = "read-only" if "rw" in lacking else f"without {','.join(lacking)}"
            seen = {"type": mount.type, "source": f"mounted from {mount.source}", "options": f"mounted {how}"}
            message = f"{path} is {seen[unmet.aspect]}, expected {unmet.expected}"
            return failed(subject, f"mount-{unmet.aspect}", message)
        if self.write or self.write_in:
            try:
                await mounts.try_writing(host, self.write_in or path)
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.ENOSPC):
                    raise
                return failed(subject, "mount-unwritable", f"cannot write to {path}: {error.strerror}")
        return passed(subject, f"{path} ({mount.type}) is mounted")

    def _requirements(self) -> Iterator[MountRequirement]:
        if types := [kind.lower() for kind in self.type]:
            yield MountRequirement(
                "type", " or ".join(types), lambda m: m.type in types or m.type.replace("nfs4", "nfs") in types
            )
        if self.source:
            yield MountRequirement("source", self.source, lambda m: m.source.rstrip("/") == self.source.rstrip("/"))
        yield MountRequirement("options", ",".join(self.options), lambda m: m.options.issuperset(self.options))


async def inspect_mount(
    host: Host, path: str, requirements: Iterable[MountRequirement], *, alive: bool
) -> tuple[mounts.MountEntry | None, MountRequirement | None]:
    """Finds the mount at `path`, or its automounter, and the first requirement that it doesn't meet.

    With `alive`, the file system is asked too, which raises `Hung`, or `OSError` if it is stale.
    """
    mount = await _find(host, path, alive)
    return mount, next((requirement for requirement in requirements if mount and not requirement.fits(mount)), None)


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
