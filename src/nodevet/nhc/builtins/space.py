"""Space and inodes. Only the named mount is asked, so that another's hang can't fail it."""

import re
from dataclasses import dataclass
from fractions import Fraction

from nodevet.checks.storage import STALE
from nodevet.errors import BadInput
from nodevet.host import mounts
from nodevet.model import Subject
from nodevet.nhc import amounts
from nodevet.nhc.builtins.mounts import ALIVE, tidy, touching
from nodevet.nhc.call import BuiltinCall


@dataclass(frozen=True)
class _Gauge:
    """One mount's kB or inodes, and how to read and spell limits on them."""

    call: BuiltinCall
    mount: mounts.MountEntry
    room: mounts.Room
    inodes: bool

    @property
    def percent(self) -> int:
        """As `df` gives it: rounded up, and leaving out root's reserve."""
        return -(-100 * self.room.used // ((self.room.used + self.room.free) or 1))

    def spell(self, value: int) -> str:
        return amounts.spell_count(value) if self.inodes else amounts.spell_size(value)

    def amount(self, text: str) -> int | None:
        try:
            return amounts.count(text) if self.inodes else amounts.size(text)
        except BadInput as error:  # NHC passes
            self.call.warn(f"{error}, so it is not checked.")
            return None

    def refuse(self, detail: str, limit: str) -> None:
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


async def check_fs_size(call: BuiltinCall) -> None:
    _total(await _measure(call, inodes=False))


async def check_fs_inodes(call: BuiltinCall) -> None:
    _total(await _measure(call, inodes=True))


async def check_fs_free(call: BuiltinCall) -> None:
    _free(await _measure(call, inodes=False))


async def check_fs_ifree(call: BuiltinCall) -> None:
    _free(await _measure(call, inodes=True))


async def check_fs_used(call: BuiltinCall) -> None:
    _used(await _measure(call, inodes=False))


async def check_fs_iused(call: BuiltinCall) -> None:
    _used(await _measure(call, inodes=True))


def _total(it: _Gauge | None) -> None:
    if not it:
        return
    least, most = [*it.call.args, ""][1:3]
    seen = f"{'inodes' if it.inodes else 'size'} {it.spell(it.room.total)}"
    if least and (limit := it.amount(least)) is not None and it.room.total < limit:
        it.refuse(f"{seen} less than minimum of {it.spell(limit)}", least)
    if most and (limit := it.amount(most)) is not None and it.room.total > limit:
        it.refuse(f"{seen} exceeds maximum of {it.spell(limit)}", most)


def _free(it: _Gauge | None) -> None:
    if not it:
        return
    text, free = it.call.args[1], it.spell(it.room.free)
    if (share := _share(text)) is not None:
        if (left := 100 - it.percent) < share:
            it.refuse(f"has only {left}%{' of inodes' * it.inodes} free ({free}), minimum is {text}", text)
    elif (limit := it.amount(text)) is not None and it.room.free < limit:
        it.refuse(f"has only {free}{' inodes' * it.inodes} free, minimum is {it.spell(limit)}", text)


def _used(it: _Gauge | None) -> None:
    if not it:
        return
    text, used = it.call.args[1], it.spell(it.room.used)
    if (share := _share(text)) is not None:
        if it.percent >= share:
            seen = f"has {it.percent}% of inodes used" if it.inodes else f"is {it.percent}% full"
            it.refuse(f"{seen} ({used}), threshold is {text}", text)
    elif (limit := it.amount(text)) is not None and it.room.used >= limit:
        it.refuse(f"has {used}{' inodes' * it.inodes} used, threshold is {it.spell(limit)}", text)


def _share(text: str) -> Fraction | None:
    return Fraction(text[:-1]) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?%", text) else None


async def _measure(call: BuiltinCall, *, inodes: bool) -> _Gauge | None:
    """None if there is nothing to judge."""
    if not any(call.args[1:]):
        call.warn("It takes a mount point and a limit, so nothing is checked.")
        return None
    path = tidy(call.args[0])
    call.subject = Subject.mount(path)
    mount = (await mounts.table(call.host)).get(path)
    if not mount or mount.type == "autofs":  # an earlier line may have just mounted it
        mount = (await mounts.table(call.host.new_round())).get(path)
    if not mount:
        call.warn(f"{path} is not a mount point, so nothing is checked.")
        return None
    if _left_out(mount, call.variables.get(flags := "DFI_FLAGS" if inodes else "DF_FLAGS")):
        call.warn(f"{flags} leaves out {path}, so nothing is checked.")
        return None
    if mount.type == "autofs":  # asking would keep it mounted for ever
        return None
    async with touching(call, path) as host:
        try:
            room = (await mounts.room(host, path))[inodes]
        except OSError as error:
            if error.errno not in STALE or call.variables.is_on(ALIVE):
                raise
            call.warn(f"{path} is mounted but stale: {error.strerror}; {ALIVE}=1 makes that a failure")
            return None
    if not inodes:
        room = mounts.Room(*(-(-value // 1024) for value in (room.total, room.used, room.free)))
    return _Gauge(call, mount, room, inodes) if room.total else None


def _left_out(mount: mounts.MountEntry, flags: str) -> bool:
    """By the site's flags for `df`, which are how it keeps NHC away from a file server."""
    local = re.search(r"(^|\s)(-[^\s\-xt]*l|--local)", flags)
    return bool(local and mount.network) or mount.type in re.findall(
        r"(?:-[A-Za-z]*?x|--exclude-type)[= ]*(\S+)", flags
    )
