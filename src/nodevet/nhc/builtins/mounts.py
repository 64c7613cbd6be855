"""`check_fs_mount`, which gives NHC's flags and messages to the logic of the kind `mount`."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator
from functools import partial

from nodevet.host import Host, Hung, Unreadable, file_probes, file_systems, mounts
from nodevet.host.mount_requirements import MountRequirement, inspect_mount
from nodevet.model import Subject
from nodevet.nhc import match
from nodevet.nhc.call import BuiltinCall, Failure, Message

ALIVE = "NODEVET_MOUNT_ALIVE"
_NAME = "check_fs_mount"
_RW, _RO = "/(^|,)rw($|,)/", "/(^|,)ro($|,)/"  # as NHC quotes them in its messages
_FIELDS = {"s": ("source", "source"), "t": ("type", "type"), "o": ("options", "listed")}  # aspect, and field of Mount


async def nhc_fs_mounts_gather_data(call: BuiltinCall) -> None:
    table = (await mounts.table(call.host.new_round())).values()
    arrays = {"FS_DEV": "source", "FS_MNTPT": "path", "FS_TYPE": "type", "FS_OPTS": "listed"}
    call.variables.set({name: [getattr(mount, field) for mount in table] for name, field in arrays.items()})


@contextlib.asynccontextmanager
async def accessing(call: BuiltinCall, path: str, name: str = "") -> AsyncIterator[Host]:
    """A host to ask about `path`. A hang is a failure that names it, and failures on a network mount are shared."""
    left = call.host.deadline - asyncio.get_running_loop().time()
    try:
        try:
            yield call.host.within(left - min(0.5, left / 10))  # before the line's own timeout, which names no path
        except Hung as hung:
            detail = Message(f"{path} hangs: {str(hung) or 'no answer in time'}")
            raise call.die(detail, code="mount-hung", name=name) from None
        except OSError as error:
            if error.errno not in mounts.STALE:
                raise
            detail = Message(f"{path} is mounted but stale: {error.strerror}")
            raise call.die(detail, code="mount-stale", name=name) from None
    except Failure as failure:
        with contextlib.suppress(Unreadable):
            mount = await mounts.find_mount(call.host.new_round().within(1), path)
            failure.shared |= bool(mount and mount.network)
        raise


def normalize(path: str) -> str:
    return path and os.path.normpath(path)


async def check_fs_mount(call: BuiltinCall, access: str = "") -> None:
    if call.args and call.args[0].startswith("/"):
        flags, rest = list(zip("fsto" if not access else "fst", call.args, strict=False)), list[str]()
    else:
        flags, rest = call.flags()
    flags += [("o", access), *(("f", path) for path in rest)]
    given = dict(flags)
    demands = [_demand(flag, value) for letter in _FIELDS for flag, value in flags if flag == letter and value]
    paths = [(normalize(value), flag == "F") for flag, value in flags if flag in "fF"]
    if not paths:
        call.warn("No mount point is given, so nothing is checked.")
    elif len(paths) == 1:
        call.subject = Subject.mount(paths[0][0])
    for path, wake in paths:
        try:
            async with accessing(call, path, _NAME) as host:
                await _check_mount(call, host, path, demands, given, wake)
        except Failure as failure:
            if call.acts and given.get("e"):
                call.start(given["e"])
            if "0" not in given:
                raise
            call.notes.append(f"{failure.message} (non-fatal)")
        else:
            if call.acts and given.get("E"):
                call.start(given["E"])


check_fs_mount_rw = partial(check_fs_mount, access=_RW)
check_fs_mount_ro = partial(check_fs_mount, access=_RO)


def _demand(flag: str, pattern: str) -> MountRequirement:
    if flag == "o" and (access := {_RW: "rw", _RO: "ro"}.get(pattern)):  # the commonest of all needs no regex
        return MountRequirement("options", pattern, lambda mount: access in mount.listed.split(","))
    (aspect, field), fits = _FIELDS[flag], match.compiled(pattern)
    return MountRequirement(aspect, pattern, lambda mount: fits(getattr(mount, field)))


async def _check_mount(
    call: BuiltinCall, host: Host, path: str, demands: list[MountRequirement], given: dict[str, str], wake: bool
) -> None:
    if wake:
        with contextlib.suppress(OSError):
            await mounts.probe_path(host, file_probes.file_info, f"{path}/.nodevet-wake")
    alive = call.variables.is_on(ALIVE)
    mount, unmet = await inspect_mount(host, path, demands, alive=alive)
    if wake or unmet or not mount or mount.type == "autofs":  # this line or an earlier one may have just mounted it
        mount, unmet = await inspect_mount(host.new_round(), path, demands, alive=alive)
    if not mount or (mount.type == "autofs" and mount.path != path):
        detail = f"{path} not mounted"
        if call.acts and path.startswith("/") and await mounts.probe_path(host, file_probes.make_folder, path):
            detail += f"; directory {path} missing (auto-fixed)"
        shared = await _would_be_network(host, path, demands)
        raise call.die(detail + _start_mount(call, path, given), code="fs-mount", shared=shared, name=_NAME)
    if unmet:
        seen = {"source": f"mounted from {mount.source}", "type": f"has incorrect type {mount.type}"}
        public = f"{path} {seen.get(unmet[0].aspect, 'mount options incorrect')}"
        detail = Message(f"{public} (should match {unmet[0].expected})", public)
        raise call.die(detail + _start_mount(call, path, given, "remount"), code="fs-mount", name=_NAME)
    if "errors=remount-ro" in mount.options and (demand := _needs_writing(mount, demands)):
        # Some kernels stop an ext4 after an error, and show no sign of that in the mount table.
        errors = await file_systems.ext4_errors(host, mount)
        if errors and errors.in_this_boot:
            public = f"{path} is read-only after a file system error"
            raise call.die(Message(f"{public} (should match {demand.expected})", public), code="fs-mount", name=_NAME)


def _needs_writing(mount: mounts.MountEntry, demands: list[MountRequirement]) -> MountRequirement | None:
    """The demand that the mount would not meet if it were listed as read-only."""
    read_only = mount._replace(listed="ro" + mount.listed[2:])
    return next((demand for demand in demands if not demand.fits(read_only)), None)


def _start_mount(call: BuiltinCall, path: str, given: dict[str, str], *options: str) -> str:
    """Starts `mount` if that is asked for and allowed, and gives the words that say so."""
    if not call.acts or "r" not in given:
        return ""
    listed = ",".join(filter(None, (*options, given.get("O"))))
    call.start(shlex.join(["mount", *(("-o", listed) if listed else ()), path]))
    return " (auto-fix in progress)"


async def _would_be_network(host: Host, path: str, demands: list[MountRequirement]) -> bool:
    def allows(kind: str) -> bool:
        return all(match.matches(kind, demand.expected) for demand in demands if demand.aspect == "type")

    if not allows("ext4") and any(allows(kind) or allows(f"fuse.{kind}") for kind in mounts.NETWORK_TYPES):
        return True
    if any(demand.aspect == "source" and ":/" in demand.expected for demand in demands):
        return True
    planned = await mounts.planned(host, path)
    return bool(planned and planned.network)
