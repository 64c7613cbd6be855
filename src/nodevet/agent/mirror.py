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
from nodevet.agent.kind_migration import migrate_by_kind
from nodevet.agent.ledger import Ledger
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.agent.snapshot import Snapshot, decode_snapshot
from nodevet.checks import failed
from nodevet.checks.notes import Notes
from nodevet.errors import StoreError, reason_of
from nodevet.host import Host, Unreadable, mounts
from nodevet.model import AGENT, MIRROR_UNREAD, ClearsOn, HoldKind, Severity, Subject
from nodevet.policy import Record, repairs
from nodevet.policy.effect import effects
from nodevet.policy.recovery import ENDS_WITHOUT_REPAIR
from nodevet.runtime.files import write_atomically
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

SCHEMA = 2
TIMEOUT = 5.0
T = TypeVar("T")


class _MirrorHeader(msgspec.Struct):
    schema: int
    node: str
    record: msgspec.Raw


class Mirror:
    """Writes the node's lasting state to the mirror, and restores it from there."""

    def __init__(self, ledger: Ledger, settings: Callable[[], Settings]) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store_was_empty = not ledger.record.boot_id  # it is new, or was wiped
        self._written: tuple[Path, bytes] | None = None
        self._io: asyncio.Future[object] | None = None
        self._lock = asyncio.Lock()

    @property
    def _path(self) -> Path | None:
        options = self._settings().agent
        return options.mirror and mirror_path(options.mirror, options.node)

    @property
    def _unread(self) -> bool:
        return any(tracked.matches((AGENT, MIRROR_UNREAD)) for tracked in self._ledger.record.faults.values())

    async def restore(self) -> None:
        """Reads the mirror into an empty store.

        Until that succeeds, a fault keeps work out: the node may have been out before the boot.
        """
        reported = self._unread  # taken before the read, as an operator may clear the fault meanwhile
        if not (self._store_was_empty or reported):
            return
        self._store_was_empty = False
        ledger, path = self._ledger, self._path
        try:
            contents = await self._run_in_thread(partial(read, path, ledger.plan.node)) if path else None
        except (OSError, ValueError) as error:
            message = f"cannot read {path}, so earlier faults are not known: {reason_of(error)}"
            if not reported:
                finding = replace(failed(Subject.NODE, MIRROR_UNREAD, message), shared=True)
                await ledger.apply(partial(policy.report, finding=finding, by=AGENT, check=AGENT))
            return
        if contents:
            record = migrate_by_kind(contents.record, ledger.plan.checks)
            self._restore_notes(record, contents.notes)
            await ledger.apply(partial(repairs.restore, mirrored=record))
        if self._unread:
            await ledger.apply(
                partial(policy.clear, words=(AGENT, MIRROR_UNREAD), by=AGENT, reason="the mirror was read")
            )

    def _restore_notes(self, record: Record, mirrored: dict[str, Notes]) -> None:
        plan = self._ledger.plan
        deep = {name for name, check in plan.checks.items() if check.deep}
        faults = [fault for fault in policy.open_faults(record, plan).values() if fault.severity is Severity.CRITICAL]
        lasting = any(fault.clears_on not in ENDS_WITHOUT_REPAIR or fault.check in deep for fault in faults)
        for name, notes in mirrored.items():
            # A copy with no lasting fault may be older than a drain for one. Without the scheduler's notes, that drain
            # counts as inherited. Only a check's notes have a space in their name.
            if lasting or " " in name:
                ours = self._ledger.notes.setdefault(name, notes)
                ours.seen.update(notes.seen)
                ours.data.update(notes.data)
                ours.accepted.update(notes.accepted)

    async def run(self) -> None:
        """Keeps the mirror up to date for ever, with a warning while it is behind."""
        while True:
            changed, problem = self._ledger.next_change(), ""
            await self.restore()
            try:
                await self.write()
            except StoreError as error:
                problem = str(error)
            await self._ledger.warn("mirror-unwritable", "" if self._unread else problem)
            await set_or_after(changed, TIMEOUT if problem else None)

    async def write(self) -> None:
        """Brings the mirror up to date, if one is configured. Raises `StoreError`."""
        async with self._lock:
            if not (path := self._path):
                return
            if self._unread:
                raise StoreError(f"{path} has not been read yet")
            data = self._encode()
            if (path, data) != self._written:
                try:
                    await self._run_in_thread(partial(write_atomically, path, data))
                except OSError as error:
                    self._written = None
                    raise StoreError(f"cannot write {path}: {reason_of(error)}") from None
                self._written = path, data

    def _encode(self) -> bytes:
        """Encodes only what must outlast a boot, so that a steady node never writes to shared storage."""
        record = self._ledger.record
        faults = {
            tracked.key: replace(tracked, passes=0, next_pass=0.0)
            for tracked, found in effects(record, self._ledger.plan)
            if found.fault.clears_on is not ClearsOn.EXPIRY
        }
        holds = tuple(hold for hold in record.holds if hold.kind is HoldKind.MAINTENANCE)  # the others end at a boot
        kept = replace(record, pending=True, faults=faults, results={}, noted={}, holds=holds)
        kept = replace(kept, spells={}, ended_spells=(), earlier_spells=0, gaps=(), open_gaps={}, watched_until=None)
        # The schedulers' notes are kept, and those of a check that misses hardware: without them it would pass.
        missing = {check for each in faults.values() for check, stored in each.findings.items() if stored.finding.lost}
        notes = {
            name: Notes(seen=notes.seen, data=notes.data)
            for name, notes in self._ledger.notes.items()
            if " " not in name or name.partition(" ")[0] in missing
        }
        for name, each in self._ledger.notes.items():
            if each.accepted:
                notes.setdefault(name, Notes()).accepted = each.accepted
        return msgspec.json.encode({"schema": SCHEMA, "node": self._ledger.plan.node, "record": kept, "notes": notes})

    async def _run_in_thread(self, work: Callable[[], T]) -> T:
        if not self._io or self._io.done():  # else the last one is still stuck, and no second one starts
            self._io = io = in_thread(work)  # type: ignore[assignment]
            await asyncio.wait([io], timeout=TIMEOUT)
            if io.done():
                return io.result()
        raise TimeoutError(0, "the file system does not answer")


async def forgets_at_boot(options: AgentOptions) -> bool:
    """Whether neither the store nor the mirror outlasts a reboot. A mount that failed leaves the mirror in memory."""
    volatile = await _in_memory(options.state_dir) if options.volatile_state is None else options.volatile_state
    return volatile and (not options.mirror or await _in_memory(options.mirror.parent))


async def _in_memory(folder: Path) -> bool:
    try:
        async with asyncio.timeout(TIMEOUT):
            real = await in_thread(partial(os.path.realpath, folder))
        mount = await mounts.find_mount(Host().within(TIMEOUT), real)
    except (Unreadable, TimeoutError):
        return True
    return not mount or mount.type in ("tmpfs", "ramfs", "rootfs", "overlay")


def mirror_path(pattern: Path, node: str) -> Path:
    return Path(str(pattern).replace("{node}", node))


def read(path: Path, node: str) -> Snapshot | None:
    """Reads a mirror, or returns None if there is none yet. A missing folder is an error: it may not be mounted."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        os.listdir(path.parent)
        return None
    try:
        header = msgspec.json.decode(data, type=_MirrorHeader)
        if header.schema > SCHEMA or header.node != node:
            raise ValueError(f"it is of {header.node}" if header.node != node else "it is from a newer nodevet")
        return decode_snapshot(data)
    except msgspec.DecodeError as error:
        raise ValueError(f"it is damaged ({error})") from None
