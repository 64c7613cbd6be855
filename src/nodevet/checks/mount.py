import asyncio
import errno
import re
from collections.abc import AsyncIterator, Iterator
from functools import cached_property

from msgspec.structs import replace

from nodevet.checks import Check, Findings, HostPath, failed, passed, skipped, unknown
from nodevet.checks.storage import find_damage, forget_unmounted, judge_path
from nodevet.config import OptionError
from nodevet.host import Host, Hung, mounts
from nodevet.host.mount_requirements import MountRequirement, inspect_mount
from nodevet.model import Finding, Outcome, Remedy, Subject

AUTOMOUNT_PAUSE = 1200  # seconds; longer than automounters wait, as each question keeps a mount from expiring
# Mounts that a container runtime or one program makes for itself, and FUSE helpers that no job reads.
_PRIVATE = re.compile(
    r"/(proc|sys|dev|run|snap|root|tmp|var/tmp|var/snap)/"
    r"|.*/(docker|containerd[^/]*|containers|kubelet|rancher|lxc|lxd|incus|snapd|apptainer|singularity|enroot)/"
)
# Where volume plug-ins mount object stores for one container or pod: Docker's, JuiceFS's and Fluid's.
_PLUGIN_VOLUME = re.compile(r"/(var/lib/docker[^/]*|var/lib/juicefs/volume|runtime-mnt)/|.*/propagated-mount/")
_HELPERS = ("lxcfs", "fuse-overlayfs", "gvfsd-fuse", "portal", "snapfuse", "squashfuse", "squashfuse_ll", "vmhgfs-fuse")
_FOR_BOOTING = ("/boot/", "/efi/")
_FAILING = "failing"  # the key of a note: for each subject that fails, its code and whether it is shared


class Mount(Check, tag="mount"):
    """A file system is mounted as expected, and answers. An automounted path is mounted by asking.

    A local one also fails if the kernel has stopped it, made it read-only or found [errors](storage.md) in this boot.

    Without `path`, it judges each network, FUSE and local file system that is mounted now, except users', pods' and
    containers' that are not in fstab, and automounted network ones.
    It leaves a mount to a `mount` check of its own, unless that is `deep`, only observes, or has `alive = false`.

    Codes: `mount-missing`, `mount-hung`, `mount-stale`, `mount-type`, `mount-source`, `mount-options`,
    `mount-unwritable`, `mount-read-only`, `mount-errors`.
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
        forget_unmounted(self, table)
        if self.path:
            return await judge_path(self, host, self.path, self._judge)
        claimed = self._claimed()
        served = [mount for mount in table.values() if _is_served(mount) and await _is_the_nodes(host, mount)]
        paths = [mount.path for mount in served if mount.path not in claimed and self._is_due(mount, host.clock())]
        groups = await asyncio.gather(
            *(self._ask_server(host, table[path]) for path in paths), self._judge_local(host, table, claimed)
        )
        findings = [finding for group in groups for finding in group]
        findings += await self._judge_unmounted(host, {*table, *claimed})
        self._note_failures(findings)
        if all(finding.outcome is Outcome.SKIP for finding in findings):  # only a pass clears a former mount's fault
            nothing = "no network file system is left to ask" if served else "no network file system is mounted"
            findings.append(passed(Subject.NODE, nothing))
        return findings

    def cleared(self, subject: str, *, forget: bool) -> None:
        super().cleared(subject, forget=forget)
        if forget:
            self.notes.data.get(_FAILING, {}).pop(subject, None)

    async def _judge_unmounted(self, host: Host, judged: set[str]) -> list[Finding]:
        """Failures for the mounts of fstab that failed and then went. systemd unmounts one whose device is gone."""
        findings = []
        for subject, (code, shared) in dict(self.notes.data.get(_FAILING, {})).items():
            if (path := subject.removeprefix("mount:")) not in judged and await mounts.is_expected(host, path):
                failure = failed(subject, code, f"{path} failed and is no longer mounted, but /etc/fstab expects it")
                findings.append(replace(failure, shared=shared, lost=True))
        return findings

    def _note_failures(self, findings: list[Finding]) -> None:
        before = self.notes.data.pop(_FAILING, {})
        for finding in findings:
            if finding.outcome is Outcome.FAIL:
                self.notes.data.setdefault(_FAILING, {})[finding.subject] = [finding.code, finding.shared]
            elif finding.outcome is Outcome.UNKNOWN and finding.subject in before:
                self.notes.data.setdefault(_FAILING, {})[finding.subject] = before[finding.subject]

    def _is_due(self, mount: mounts.MountEntry, now: float) -> bool:
        return not mount.automounted or now >= self._next_question.get(mount.path, 0)

    async def _ask_server(self, host: Host, mount: mounts.MountEntry) -> list[Finding]:
        async def judge(host: Host, path: str) -> AsyncIterator[Finding]:
            try:
                async for finding in self._judge(host, path):
                    yield finding
            except OSError as error:
                # Without `allow_other`, only its owner may ask a FUSE daemon; and it needn't implement statfs.
                if not mount.fuse or error.errno not in (errno.EACCES, errno.EPERM, errno.ENOSYS, errno.ENOENT):
                    raise
                yield skipped(f"{path} can't be asked: {error.strerror}", Subject.mount(path))

        findings = await judge_path(self, host, mount.path, judge)
        if mount.automounted and all(finding.outcome in (Outcome.PASS, Outcome.SKIP) for finding in findings):
            self._next_question[mount.path] = host.clock() + AUTOMOUNT_PAUSE
        return findings

    async def _judge_local(self, host: Host, table: dict[str, mounts.MountEntry], claimed: set[str]) -> list[Finding]:
        """Findings for the local file systems that are unwell, or have been. Each is judged at one of its mounts."""
        chosen: dict[str, mounts.MountEntry] = {}
        local = [mount for mount in table.values() if mount.type in mounts.DISK_TYPES]
        for mount in sorted(local, key=lambda m: (m.mount_read_only, m.path not in claimed, len(m.path))):
            if await _is_the_nodes(host, mount):
                chosen.setdefault(mount.device or mount.source, mount)
        asked = (self._judge_disk(host, mount) for mount in chosen.values() if mount.path not in claimed)
        findings = await asyncio.gather(*asked)
        self._unwell.update(finding.subject for finding in findings if finding.outcome is not Outcome.PASS)
        return [finding for finding in findings if finding.subject in self._unwell]

    async def _judge_disk(self, host: Host, mount: mounts.MountEntry) -> Finding:
        path, subject = mount.path, Subject.mount(mount.path)
        try:
            finding = await find_damage(self, host, path, mount)
            if not finding and self.alive and not mount.automounted:
                await mounts.mode(host, path)  # an XFS that is shut down refuses this; statfs would pass, or be slow
        except Hung:  # none of this waits for the drive, so a hang says nothing about it
            return unknown(subject, f"no answer about {path} within {self.timeout}")
        except ChildProcessError as error:
            return unknown(subject, f"{path}: {error.strerror}")
        except OSError as error:
            stale = failed(subject, "mount-stale", f"{path} is mounted but stale: {error.strerror}")
            finding = stale if error.errno in mounts.STALE else None
        if finding and f"{path}/".startswith(_FOR_BOOTING):  # no job uses it
            return replace(finding, outcome=Outcome.WARN, remedy=Remedy.NONE)
        return finding or passed(subject, f"{path} ({mount.type}) is mounted")

    @cached_property
    def _unwell(self) -> set[str]:
        """The local file systems that have had a problem. They get a finding of their own, which can clear it."""
        return set()

    @cached_property
    def _next_question(self) -> dict[str, float]:
        """When each automounted file system may be asked again."""
        return {}

    def _claimed(self) -> set[str]:
        """The mount points that have a check of their own."""
        claimed: set[str] = set()
        for other in self.neighbours:
            if isinstance(other, Mount) and other.path and other.alive and not other.deep:
                claimed.update((other.path, *other._resolved_path) if self.observes or not other.observes else ())
        return claimed

    @cached_property
    def _resolved_path(self) -> list[str]:
        """The mount point that `path` last led to, which differs for a symbolic link."""
        return []

    async def _judge(self, host: Host, path: str) -> AsyncIterator[Finding]:
        subject = Subject.mount(path)
        mount, unmet = await inspect_mount(host, path, self._requirements(), alive=self.alive)
        self._resolved_path[:] = [mount.path] if mount else []
        if not mount:
            network = any(mounts.is_network(kind.lower()) for kind in self.type)
            yield replace(failed(subject, "mount-missing", f"{path} is not mounted"), shared=network)
        elif mount.type == "autofs":
            yield passed(subject, f"{path} is served by the automounter")
        else:
            problem = None
            async for problem in self._problems(host, path, mount, unmet):
                yield problem
            if not problem:
                yield passed(subject, f"{path} ({mount.type}) is mounted")

    async def _problems(
        self, host: Host, path: str, mount: mounts.MountEntry, unmet: list[MountRequirement]
    ) -> AsyncIterator[Finding]:
        """What is wrong with a mount. It goes on after a failure, whose code may be silenced or ignored."""
        subject = Subject.mount(path)
        lacking = [option for option in self.options if option not in mount.options]
        how = "read-only" if "rw" in lacking else f"without {','.join(lacking)}"
        seen = {"type": mount.type, "source": f"mounted from {mount.source}", "options": f"mounted {how}"}
        for each in unmet:
            yield failed(subject, f"mount-{each.aspect}", f"{path} is {seen[each.aspect]}, expected {each.expected}")
        damage = await find_damage(self, host, path, mount, demanded=self.options) if self.alive else None
        if damage:
            yield damage
        is_another = any(each.aspect != "options" for each in unmet)  # we weren't asked to write to that one
        is_stopped = damage and damage.code != "mount-errors"
        if (self.write or self.write_in) and not (is_another or is_stopped):
            try:
                await mounts.try_writing(host, self.write_in or path)
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.ENOSPC):
                    raise
                yield failed(subject, "mount-unwritable", f"cannot write to {path}: {error.strerror}")

    def _requirements(self) -> Iterator[MountRequirement]:
        if types := [kind.lower() for kind in self.type]:
            yield MountRequirement(
                "type", " or ".join(types), lambda m: m.type in types or m.type.replace("nfs4", "nfs") in types
            )
        if self.source:
            yield MountRequirement("source", self.source, lambda m: m.source.rstrip("/") == self.source.rstrip("/"))
        yield MountRequirement("options", ",".join(self.options), lambda m: m.options.issuperset(self.options))


async def _is_the_nodes(host: Host, mount: mounts.MountEntry) -> bool:
    return not _looks_private(mount) or await mounts.is_expected(host, mount.path)


def _looks_private(mount: mounts.MountEntry) -> bool:
    """Whether it seems to belong to one user, pod, container or program."""
    if mount.personal or (mount.fuse and _PLUGIN_VOLUME.match(mount.path)):
        return True
    if mount.network:
        return mount.fuse and mount.path.startswith("/root/")
    # A service's own FUSE daemon, such as a snapshotter's; or an image that somebody has mounted for a while.
    passing = mount.path.startswith("/var/lib/") if mount.fuse else mount.source.startswith("/dev/loop")
    return passing or bool(_PRIVATE.match(mount.path))


def _is_served(mount: mounts.MountEntry) -> bool:
    """Whether a server or a FUSE daemon answers for it, and should be asked."""
    if mount.fuse:
        return mount.type.removeprefix("fuse.") not in _HELPERS and mount.source not in _HELPERS
    return mount.network and not mount.automounted
