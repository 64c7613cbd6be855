"""Checks of space and inodes. Only the named mount is asked, so that another's hang can't fail them."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nodevet.host import mounts
from nodevet.model import Subject
from nodevet.nhc import amounts
from nodevet.nhc.builtins.mounts import ALIVE, accessing, normalize
from nodevet.nhc.call import BuiltinCall


class _MountUsage(NamedTuple):
    """One mount's kB or inodes, and how to parse and format limits on them."""

    call: BuiltinCall
    mount: mounts.MountEntry
    room: mounts.Capacity
    inodes: bool

    @property
    def percent(self) -> int:
        """The share that is used, as `df` gives it: rounded up, and leaving out root's reserve."""
        return -(-100 * self.room.used // ((self.room.used + self.room.free) or 1))

    def format(self, value: int) -> str:
        return amounts.format_count(value) if self.inodes else amounts.format_size(value)

    def parse_limit(self, text: str) -> int | None:
        return self.call.parse_limit(text, amounts.count if self.inodes else amounts.size)

    def fail(self, detail: str, limit: str) -> None:
        """Fails, unless NHC would never have looked."""
        call, detail = self.call, f"{self.mount.path} {detail}"
        if re.search(r"i|\..*%" + "|b" * self.inodes, limit.lower()):
            call.warn(f"{detail}; NHC ignores a limit spelled {limit}")
        elif call.args[0] != self.mount.path:
            call.warn(f"{detail}; NHC ignores a mount point spelled {call.args[0]}")
        elif self.inodes and not re.search(r"(^|\s)-(\w*|-)i", call.variables.get("DFI_FLAGS", "-i")):
            call.warn(f"{detail}; NHC counts no inodes, as DFI_FLAGS lacks -i")
        else:
            raise call.die(detail, shared=self.mount.network)


def _compare_total(usage: _MountUsage) -> None:
    least, most = usage.call.padded_args(3)[1:]
    seen = f"{'inodes' if usage.inodes else 'size'} {usage.format(usage.room.total)}"
    if least and (limit := usage.parse_limit(least)) is not None and usage.room.total < limit:
        usage.fail(f"{seen} less than minimum of {usage.format(limit)}", least)
    if most and (limit := usage.parse_limit(most)) is not None and usage.room.total > limit:
        usage.fail(f"{seen} exceeds maximum of {usage.format(limit)}", most)


def _compare_free(usage: _MountUsage) -> None:
    text, free = usage.call.args[1], usage.format(usage.room.free)
    if (share := _share(text)) is not None:
        if (left := 100 - usage.percent) < share:
            usage.fail(f"has only {left}%{' of inodes' * usage.inodes} free ({free}), minimum is {text}", text)
    elif (limit := usage.parse_limit(text)) is not None and usage.room.free < limit:
        usage.fail(f"has only {free}{' inodes' * usage.inodes} free, minimum is {usage.format(limit)}", text)


def _compare_used(usage: _MountUsage) -> None:
    text, used = usage.call.args[1], usage.format(usage.room.used)
    if (share := _share(text)) is not None:
        if usage.percent >= share:
            seen = f"has {usage.percent}% of inodes used" if usage.inodes else f"is {usage.percent}% full"
            usage.fail(f"{seen} ({used}), threshold is {text}", text)
    elif (limit := usage.parse_limit(text)) is not None and usage.room.used >= limit:
        usage.fail(f"has {used}{' inodes' * usage.inodes} used, threshold is {usage.format(limit)}", text)


def _share(text: str) -> int | None:
    """A percentage, rounded up, which changes no comparison with `df`'s whole ones."""
    found = re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?%", text)
    return int(found[1]) + bool(int(found[2] or 0)) if found else None


async def _check(call: BuiltinCall, compare: Callable[[_MountUsage], None], inodes: bool) -> None:
    """Measures the mount that the call names and compares it with the limits, if there is anything to check."""
    if not any(call.args[1:]):
        call.warn("It takes a mount point and a limit, so nothing is checked.")
        return
    path = normalize(call.args[0])
    call.subject = Subject.mount(path)
    mount = (await mounts.table(call.host)).get(path)
    if not mount or mount.type == "autofs":  # an earlier line may have just mounted it
        mount = (await mounts.table(call.host.new_round())).get(path)
    if not mount:
        call.warn(f"{path} is not a mount point, so nothing is checked.")
        return
    if _is_excluded(mount, call.variables.get(flags := "DFI_FLAGS" if inodes else "DF_FLAGS")):
        call.warn(f"{flags} leaves out {path}, so nothing is checked.")
        return
    if mount.type == "autofs":  # asking would keep it mounted for ever
        return
    async with accessing(call, path) as host:
        try:
            room = (await mounts.room(host, path))[inodes]
        except OSError as error:
            if error.errno not in mounts.STALE or call.variables.is_on(ALIVE):
                raise
            call.warn(f"{path} is mounted but stale: {error.strerror}; {ALIVE}=1 makes that a failure")
            return
    if not inodes:
        room = mounts.Capacity(*(-(-value // 1024) for value in (room.total, room.used, room.free)))
    if room.total:
        compare(_MountUsage(call, mount, room, inodes))


def _is_excluded(mount: mounts.MountEntry, flags: str) -> bool:
    """Whether the site's flags for `df` exclude the mount. That is how it keeps NHC away from a file server."""
    local = re.search(r"(^|\s)(-[^\s\-xt]*l|--local)", flags)
    excluded_types = re.findall(r"(?:-[A-Za-z]*?x|--exclude-type)[= ]*(\S+)", flags)
    return bool(local and mount.network) or mount.type in excluded_types


check_fs_size = partial(_check, compare=_compare_total, inodes=False)
check_fs_inodes = partial(_check, compare=_compare_total, inodes=True)
check_fs_free = partial(_check, compare=_compare_free, inodes=False)
check_fs_ifree = partial(_check, compare=_compare_free, inodes=True)
check_fs_used = partial(_check, compare=_compare_used, inodes=False)
check_fs_iused = partial(_check, compare=_compare_used, inodes=True)
