"""Turns a hung, stale or damaged file system into a finding, for every check that touches one."""

from collections.abc import AsyncIterator, Callable, Container

from msgspec.structs import replace

from nodevet.checks.base import Check, failed, unknown, warned
from nodevet.host import Host, Hung, Unreadable, file_systems, mounts
from nodevet.model import Finding, Subject

_DEVICE_OF = "device of "  # with a mount point, the key of a note


async def judge_path(
    check: Check, host: Host, path: str, judge: Callable[[Host, str], AsyncIterator[Finding]], subject: str = ""
) -> list[Finding]:
    """Returns what `judge` finds for `path`, and any failure of its mount. A network file system's are `shared`."""
    subject = subject or Subject.mount(path)
    mount = await mounts.find_mount(host, path)
    if mount and mount.network:
        check.notes.seen[subject] = mount.path  # still known when it is no longer mounted
    elif mount and mount.type != "autofs" and check.notes.seen.get(subject) == mount.path:
        check.notes.forget(subject)  # a local file system has taken its place
    findings = []
    try:
        async for finding in judge(host, path):
            findings.append(finding)  # one by one, as they still hold if a later step raises
    except Hung as hung:
        why = str(hung) or f"no answer within {check.timeout}"
        findings.append(failed(subject, "mount-hung", f"{path} hangs: {why}"))
    except Unreadable as error:
        findings.append(unknown(subject, str(error)))
    except OSError as error:
        if error.errno in mounts.STALE:
            findings.append(failed(subject, "mount-stale", f"{path} is mounted but stale: {error.strerror}"))
        else:
            findings.append(unknown(subject, f"{path}: {error.strerror}"))
    return [replace(finding, shared=finding.shared or subject in check.notes.seen) for finding in findings]


async def find_damage(
    check: Check, host: Host, path: str, mount: mounts.MountEntry, *, demanded: Container[str] = ()
) -> Finding | None:
    """What the kernel holds against a local file system. `demanded` are the options that it must have."""
    if mount.type not in mounts.DISK_TYPES:
        return None
    subject = Subject.mount(path)
    if await _lost_device(check, host, mount):
        return failed(subject, "mount-stale", f"{path} is mounted, but its device {mount.source} is gone")
    if mount.stopped or ("ro" not in demanded and await file_systems.turned_read_only(host, mount)):
        what = "has been shut down" if "shutdown" in mount.options else "has turned read-only"
        return failed(subject, "mount-read-only", f"{path} ({mount.type} on {mount.source}) {what}, expected rw")
    if not (errors := await file_systems.ext4_errors(host, mount)):
        return None
    seen = f"{path} ({mount.type} on {errors.device}) has had {errors.number} error{'s' * (errors.number > 1)}"
    # Some kernels stop an ext4 with no other sign, so a new error counts even though the mount looks sound.
    if errors.in_this_boot or ("rw" in demanded and not errors.time_known):
        when = "in this boot" if errors.time_known else "at an unknown time"
        return failed(subject, "mount-errors", f"{seen}, the last {when}; unmount it and run fsck")
    return warned(subject, "mount-errors", f"{seen} since its last fsck; unmount it and run fsck")


async def _lost_device(check: Check, host: Host, mount: mounts.MountEntry) -> bool:
    """Whether the mount's device was there and is gone. A file system goes on answering from its cache."""
    if not mount.device or mount.device.startswith("0:"):  # btrfs has a number of its own
        return False
    key, present = _DEVICE_OF + mount.path, await file_systems.read_only_flag(host, mount) is not None
    if present:
        check.notes.data[key] = mount.id
    return not present and check.notes.data.get(key) == mount.id


def forget_unmounted(check: Check, table: dict[str, mounts.MountEntry]) -> None:
    """Drops the notes about devices whose mounts have gone, as jobs may mount any number."""
    for key in list(check.notes.data):
        if key.startswith(_DEVICE_OF) and key.removeprefix(_DEVICE_OF) not in table:
            del check.notes.data[key]
