"""The mount table, and probes of one mount at a time."""

import errno
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast

from nodevet.config import Size
from nodevet.host import file_probes, path_probes
from nodevet.host.view import Host, T, Ts, Unreadable

NETWORK_TYPES = frozenset(
    {"afs", "beegfs", "ceph", "ceph-fuse", "cifs", "daos", "glusterfs", "gpfs", "juicefs", "lustre", "nfs", "nfs4"}
    | {"panfs", "pvfs2", "quobyte", "smb3", "wekafs"}
    # FUSE clients of object stores and other servers. Some give their name as the source, and `fuse` as the type.
    | {"alluxio-fuse", "blobfuse", "blobfuse2", "cvmfs", "cvmfs2", "dfuse", "gcsfuse", "geesefs", "goofys", "mfs"}
    | {"mountpoint-s3", "ossfs", "rclone", "s3fs", "seaweedfs", "sshfs"}
)
# The errors of a file system that is mounted, but has lost its server or its drive.
STALE = {errno.ESTALE, errno.ENOTCONN, errno.EIO, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT}
STALE |= {errno.ESHUTDOWN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ENODEV, errno.EREMOTEIO}
# Those that lie on a local drive and can be written. The kernel may stop them after an error.
DISK_TYPES = frozenset({"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "vfat", "xfs"})
# Since Linux 6.15, ext4 stays `rw` when it takes no more writes, and adds one of these.
_STOPPED = frozenset({"emergency_ro", "shutdown"})
# The options of a file system that /proc/mounts lists before those of the mount.
_EARLY = re.compile(r'(?:,(?:sync|dirsync|mand|lazytime|seclabel|\w*context=(?:"[^"]*"|[^,]*))(?![^,]))*')
# Where the kubelet mounts pods' volumes, whatever its own folder is.
_POD_VOLUME = re.compile(r"/pods/[0-9a-f-]{32,36}/volume(s|-subpaths)/|/plugins/kubernetes\.io/|/kubelet/plugins/")


def is_network(kind: str) -> bool:
    return kind.removeprefix("fuse.") in NETWORK_TYPES


def is_pod_volume(path: str) -> bool:
    return bool(_POD_VOLUME.search(path))


class MountEntry(NamedTuple):
    path: str
    source: str
    type: str
    options: frozenset[str]
    id: str = ""  # differs after a remount
    automounted: bool = False
    listed: str = ""  # the options as /proc/mounts spells them
    mount_read_only: bool = False  # this one mount's own flag
    system_read_only: bool = False  # the superblock's flag, which all mounts of the file system share

    @property
    def device(self) -> str:
        """The file system's device number, such as `259:1`. It is empty if the table doesn't give it."""
        return self.id.partition(" ")[2]

    @property
    def fuse(self) -> bool:
        return self.type.partition(".")[0] in ("fuse", "fuseblk")

    @property
    def network(self) -> bool:
        return is_network(self.source if self.type == "fuse" else self.type)

    @property
    def stopped(self) -> bool:
        """Whether the kernel says that it takes no more writes."""
        return not _STOPPED.isdisjoint(self.options)

    @property
    def personal(self) -> bool:
        """Whether it was mounted by or for one user or pod, which may break it or take it away at any time."""
        by_user = any(option.startswith(("user_id=", "user=")) and option != "user_id=0" for option in self.options)
        by_session = self.path.startswith(("/run/user/", "/media/", "/run/media/"))
        return by_user or by_session or is_pod_volume(self.path)


class Usage(NamedTuple):
    path: str  # with symbolic links resolved
    total: Size
    free: Size  # for users other than root
    inodes: int
    free_inodes: int


class Capacity(NamedTuple):
    """A file system's bytes or inodes. What is kept for root is neither used nor free."""

    total: int
    used: int
    free: int


async def table(host: Host) -> dict[str, MountEntry]:
    """The topmost mount at each mount point."""
    return host.read_once(_read)


async def find_mount(host: Host, path: str | Path) -> MountEntry | None:
    """The mount that `path` lies on."""
    mounts = await table(host)
    return next((mounts[at] for at in _upwards(str(path)) if at in mounts), None)


async def usage(host: Host, path: str | Path) -> Usage:
    """Asks a file system how full it is, and touches no other. Raises `Hung`, or `OSError` if it is stale."""
    real, total, free, inodes, free_inodes = await probe_path(host, file_probes.statfs, path)
    return Usage(_on_host(host.root, real) or str(path), Size(total), Size(free), inodes, free_inodes)


@functools.lru_cache(maxsize=256)
def _on_host(root: Path, path: str) -> str | None:
    """The host's name for a path under its root."""
    return str("/" / Path(path).relative_to(root)) if Path(path).is_relative_to(root) else None


async def room(host: Host, path: str) -> tuple[Capacity, Capacity]:
    """A file system's bytes and inodes, asked once a round. Raises as `usage` does."""
    return await host.once(_read_room, path)


async def _read_room(host: Host, path: str) -> tuple[Capacity, Capacity]:
    space, inodes = await probe_path(host, file_probes.room, path)
    return Capacity(*space), Capacity(*inodes)


async def planned(host: Host, path: str) -> MountEntry | None:
    """What /etc/fstab would mount at `path`."""
    return (await host.once(_read_fstab)).get(path)


async def is_expected(host: Host, path: str) -> bool:
    """Whether /etc/fstab mounts something at `path` at each boot."""
    plan = await planned(host, path)
    return bool(plan and "noauto" not in plan.options)


async def _read_fstab(host: Host) -> dict[str, MountEntry]:
    text = await host.probe("/etc/fstab", file_probes.read_text, host.path("/etc/fstab")) or ""
    plans: dict[str, MountEntry] = {}
    for row in map(str.split, text.split("\n")):
        if len(row) > 2 and not row[0].startswith("#"):
            path = os.path.normpath(_unescape(row[1]))
            plans.setdefault(path, MountEntry(path, row[0], row[2], frozenset("".join(row[3:4]).split(","))))
    return plans


async def mode(host: Host, path: str) -> int:
    """The `st_mode` of a file, which may lie on a mount that hangs."""
    return (await probe_path(host, file_probes.file_info, path))[0]


async def probe_path(
    host: Host, function: Callable[[str, *Ts], T], path: str | Path, *more: *Ts, follow: bool = True
) -> T:
    """Runs a probe of one path, which may lie on a mount that hangs. Without `follow`, it gets a link itself."""
    subject = await _subject(host, path)
    if host.root == Path("/"):
        return await host.probe(subject, function, host.path(path), *more)
    call = function.__module__, function.__name__, str(path), more
    return cast(T, await host.probe(subject, path_probes.call_resolved, str(host.root), follow, *call))


async def try_writing(host: Host, folder: str) -> None:
    """Writes, syncs and removes a small file as the host would. Raises `Unreadable` if only we are unable to."""
    subject = await _subject(host, folder)
    view: str | None = host.path(folder)
    if host.root != Path("/"):
        real = await host.probe(subject, path_probes.resolve, str(host.root), str(folder))
        # Making one mount read-only, and not its file system, does not reach a container's copy of that mount.
        if (mount := await find_mount(host, real)) and "ro" in mount.options:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), folder)
        view = await host.probe(subject, path_probes.find_writable_view, str(host.root), real)
    if not view:
        raise Unreadable(f"cannot try writing to {folder}: {host.root} is mounted read-only for the agent")
    await host.probe(subject, file_probes.write, view)


async def _subject(host: Host, path: str | Path) -> str:
    # With the id in it, a child that is stuck on a lazily unmounted file system doesn't speak for its successor.
    try:
        mount = await find_mount(host, path)
    except Unreadable:
        mount = None
    return f"{path} on {mount.id if mount else ''}"


@functools.lru_cache(maxsize=256)
def _upwards(path: str) -> tuple[str, ...]:
    return tuple(map(str, (Path(path), *Path(path).parents)))


def _read(host: Host) -> dict[str, MountEntry]:
    # In a container that is given the host's /proc, `self` is still the container.
    files = ["/proc/1/mountinfo"] if host.root != Path("/") else []
    for file in (*files, "/proc/self/mountinfo", "/proc/self/mounts", "/proc/mounts"):
        try:
            if mounts := _parse(host.read(file), with_ids=file.endswith("info")):
                return mounts
        except OSError:
            continue
    raise Unreadable(f"cannot read the mount table under {host.path('/proc')}")


@functools.lru_cache(maxsize=1)  # it seldom changes between rounds
def _parse(text: str, *, with_ids: bool) -> dict[str, MountEntry]:
    rows = []
    for line in text.split("\n"):
        if with_ids:
            head, _, tail = line.partition(" - ")
            ours, theirs = head.split(" "), tail.split(" ")
            if len(ours) >= 6 and len(theirs) >= 3:
                listed, flags = _merged(ours[5], theirs[2]), (ours[5][:2] == "ro", theirs[2][:2] == "ro")
                rows.append((ours[4], theirs[1], theirs[0], listed, f"{ours[0]} {ours[2]}", flags))
        elif len(fields := line.split(" ")) >= 4:
            rows.append((fields[1], fields[0], fields[2], fields[3], "", (False, False)))
    automounts = tuple(f"{path}/" for path, _, kind, *_ in rows if kind == "autofs")
    mounts = {}
    for path, source, kind, listed, mount_id, flags in rows:
        listed = listed.strip()
        if kind in DISK_TYPES and not _STOPPED.isdisjoint(listed.split(",")):
            listed = "ro" + listed[2:]  # as older kernels say it, and as a check that demands `rw` must see it
        options = frozenset(listed.split(","))
        automounted = f"{path}/".startswith(automounts)
        mount = MountEntry(_unescape(path), _unescape(source), kind, options, mount_id, automounted, listed, *flags)
        if kind != "rootfs" or mount.path not in mounts:
            mounts[mount.path] = mount
    return mounts


def _merged(of_mount: str, of_system: str) -> str:
    """Joins the options of a mount and of its file system. Each begins with `ro` or `rw`, and `ro` wins."""
    early = _EARLY.match(of_system, 2)
    end = early.end() if early else 2
    access = "ro" if "ro" in (of_mount[:2], of_system[:2]) else "rw"
    return access + of_system[2:end] + of_mount[2:] + of_system[end:]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field
