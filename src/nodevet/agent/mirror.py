"""For diskless nodes: a copy of the open faults and repair attempts on shared storage, restored at boot."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.ledger import Ledger
from nodevet.agent.nhc_migration import with_todays_nhc_names
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.agent.snapshot import decode_snapshot
from nodevet.checks import failed
from nodevet.checks.notes import Notes
from nodevet.errors import reason_of
from nodevet.host import Host, Unreadable, mounts
from nodevet.model import AGENT, ClearsOn, Severity, Subject
from nodevet.policy import Record, repairs
from nodevet.policy.effect import effects
from nodevet.policy.recovery import ENDS_WITHOUT_REPAIR
from nodevet.runtime.files import write_atomically
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

SCHEMA = 2
UNREAD = "mirror-unread"
PATIENCE = 5.0
T = TypeVar("T")


class _Heading(msgspec.Struct):
    schema: int
    node: str
    record: msgspec.Raw


class Copy(msgspec.Struct):
    schema: int
    node: str
    record: Record
    notes: dict[str, Notes] = {}  # the schedulers', and those of checks that miss hardware


class Mirror:
    def __init__(self, ledger: Ledger, settings: Callable[[], Settings]) -> None:
        self._ledger = ledger
        self._settings = settings
        self._wanted = not ledger.record.boot_id  # the store is empty: it is new, or was wiped
        self._written: tuple[Path, bytes] | None = None
        self._io: asyncio.Future[object] | None = None
        self._lock = asyncio.Lock()

    @property
    def _path(self) -> Path | None:
        options = self._settings().agent
        return options.mirror and mirror_path(options.mirror, options.node)

    @property
    def _unread(self) -> bool:
        return any(tracked.matches((AGENT, UNREAD)) for tracked in self._ledger.record.faults.values())

    async def restore(self) -> None:
        """Until it has been read, a fault keeps work out: the node may have been out before the boot."""
        ledger, path, wanted, self._wanted = self._ledger, self._path, self._wanted or self._unread, False
        if not wanted:
            return
        try:
            copy = await self._off_loop(partial(read, path, ledger.plan.node)) if path else None
        except (OSError, ValueError) as error:
            message = f"cannot read {path}, so earlier faults are not known: {reason_of(error)}"
            if not self._unread:
                finding = replace(failed(Subject.NODE, UNREAD, message), shared=True)
                await ledger.apply(partial(policy.report, finding=finding, by=AGENT, check=AGENT))
            return
        if copy:
            copy.record = with_todays_nhc_names(copy.record, ledger.plan.checks)
            # A copy with no lasting fault may be older than a drain for one, which must then count as inherited.
            deep = {name for name, terms in ledger.plan.checks.items() if terms.deep}
            faults = [
                f for f in policy.open_faults(copy.record, ledger.plan).values() if f.severity is Severity.CRITICAL
            ]
            explains = any(fault.clears_on not in ENDS_WITHOUT_REPAIR or fault.check in deep for fault in faults)
            for name, notes in copy.notes.items():
                if explains or " " in name:
                    ours = ledger.notes.setdefault(name, notes)
                    ours.seen.update(notes.seen)
                    ours.data.update(notes.data)
            await ledger.apply(partial(repairs.restore, mirrored=copy.record))
        if self._unread:
            await ledger.apply(partial(policy.clear, words=(AGENT, UNREAD), by=AGENT, reason="the mirror was read"))

    async def attend(self) -> None:
        """For ever."""
        while True:
            changed = self._ledger.next_change()
            await self.restore()
            problem = await self.flush()
            await self._ledger.warn("mirror-unwritable", "" if self._unread else problem)
            await set_or_after(changed, PATIENCE if problem else None)

    async def flush(self) -> str:
        """Why the mirror is behind, or ""."""
        async with self._lock:
            if not (path := self._path):
                return ""
            if self._unread:
                return f"{path} has not been read yet"
            data = self._encode()
            if (path, data) != self._written:
                try:
                    await self._off_loop(partial(write_atomically, path, data))
                except OSError as error:
                    self._written = None
                    return f"cannot write {path}: {reason_of(error)}"
                self._written = path, data
            return ""

    def _encode(self) -> bytes:
        """Only what a boot must not forget, so that a steady node never writes to shared storage."""
        record = self._ledger.record
        faults = {
            tracked.key: replace(tracked, passes=0, next_pass=0.0)
            for tracked, found in effects(record, self._ledger.plan)
            if found.fault.clears_on is not ClearsOn.EXPIRY
        }
        kept = replace(
            record, pending=True, faults=faults, results={}, noted={}, spells={}, ended_spells=(), earlier_spells=0
        )
        # Without its notes, a check would no longer expect the hardware, and would pass.
        missing = {check for each in faults.values() for check, stored in each.findings.items() if stored.finding.lost}
        notes = {
            name: Notes(seen=notes.seen, data=notes.data)
            for name, notes in self._ledger.notes.items()
            if " " not in name or name.partition(" ")[0] in missing
        }
        return msgspec.json.encode(Copy(SCHEMA, self._ledger.plan.node, kept, notes))

    async def _off_loop(self, work: Callable[[], T]) -> T:
        if not self._io or self._io.done():  # else the last one is still stuck, and no second one starts
            self._io = io = in_thread(work)  # type: ignore[assignment]
            await asyncio.wait([io], timeout=PATIENCE)
            if io.done():
                return io.result()
            io.add_done_callback(lambda late: late.exception())
        raise TimeoutError(0, "the file system does not answer")


async def forgets_at_boot(options: AgentOptions) -> bool:
    """Whether neither the store nor the mirror outlasts a reboot. A mount that failed leaves the mirror in memory."""
    volatile = await _in_memory(options.state_dir) if options.volatile_state is None else options.volatile_state
    return volatile and (not options.mirror or await _in_memory(options.mirror.parent))


async def _in_memory(folder: Path) -> bool:
    try:
        async with asyncio.timeout(PATIENCE):
            real = await in_thread(partial(os.path.realpath, folder))
        mount = await mounts.holding(Host().within(PATIENCE), real)
    except (Unreadable, TimeoutError):
        return True
    return not mount or mount.type in ("tmpfs", "ramfs", "rootfs", "overlay")


def mirror_path(pattern: Path, node: str) -> Path:
    return Path(str(pattern).replace("{node}", node))


def read(path: Path, node: str) -> Copy | None:
    """None if there is none yet. A missing folder is an error: the file system may not be mounted."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        os.listdir(path.parent)
        return None
    try:
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.schema > SCHEMA or heading.node != node:
            raise ValueError(f"it is of {heading.node}" if heading.node != node else "it is from a newer nodevet")
        snapshot = decode_snapshot(data)
    except msgspec.DecodeError as error:
        raise ValueError(f"it is damaged ({error})") from None
    return Copy(heading.schema, node, snapshot.record, snapshot.notes)
