"""Applies the policy, stores the result, and only then lets anyone see it."""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.cap_question import CapQuestion
from nodevet.agent.journal import Journal
from nodevet.agent.kind_migration import migrate_by_kind
from nodevet.agent.snapshot import Snapshot
from nodevet.agent.store import Store, in_store_thread
from nodevet.api.last_verdict import LastVerdictWriter
from nodevet.checks import warned
from nodevet.checks.notes import Notes
from nodevet.errors import StoreError
from nodevet.host import Host, boot
from nodevet.model import (
    AGENT,
    ClearsOn,
    Event,
    EventType,
    Fault,
    Hold,
    HoldKind,
    JobCount,
    Remedy,
    Scope,
    Severity,
    Subject,
    Verdict,
    one_line,
)
from nodevet.model.verdicts import KEPT_IN
from nodevet.policy import Now, Plan, Record, RecordChange, cap
from nodevet.runtime.threads import POOL
from nodevet.runtime.waiting import set_or_after

STALL = 2.0  # seconds that a verdict waits for a slow disk
BATCH_FOR = 0.02  # seconds that a change with no event waits for the checks that are still running
LOOK_EVERY = 15.0  # seconds after which an agent with nothing to do looks whether its store is still there
_NOT_JSON = (TypeError, ValueError, OverflowError, RecursionError)
Step = Callable[[Record, Plan, Now], RecordChange]
log = logging.getLogger(__name__)


class _Write(NamedTuple):
    """A write to the store, which may still be running."""

    snapshot: bytes
    last_id: int
    left_out: str | None  # why the snapshot is not whole
    problem: concurrent.futures.Future[str | None]


class Ledger:
    """Holds the node's record and its verdict. Every change goes through `apply`."""

    def __init__(self, plan: Plan, host: Host, store: Store | None = None, start: Snapshot | None = None) -> None:
        snapshot, last_id = store.load() if store else (start or Snapshot(), 0)
        self.plan = plan
        self.record = migrate_by_kind(snapshot.record, plan.checks)
        self.notes: dict[str, Notes] = snapshot.notes
        self.journal = Journal(store, last_id)
        self.trouble: Fault | None = None  # why the store is behind
        self.last_verdict: LastVerdictWriter | None = None
        self._left: tuple[object, concurrent.futures.Future[bool]] | None = None  # its latest write
        self._remarks: dict[str, str] = {}
        self._warnings: dict[str, Fault] = {}
        self._job_counts: dict[Hold, JobCount] = {}  # by `_identity`: each is true only for that hold
        self.verdict = policy.verdict(self.record, plan)
        self._host = host
        self._store = store
        self._saved = b""
        self._write: _Write | None = None
        self._behind = False  # the trouble is more than a warning of a full disk
        self._flushing = asyncio.Lock()
        self._next_flush: asyncio.Task[None] | None = None  # shared by all changes that are made before it begins
        self.verify_store = False  # the next flush looks at the store's file, even with nothing to write
        self._running_checks = 0
        self._flush_now = asyncio.Event()  # ends the wait for those
        self._changed = asyncio.Event()
        self.cap_question = CapQuestion(lambda: self.record.cap)
        self._published_patience = self.record.cap.patience  # it changes with no event, but the mirror must follow
        self._booted = ("", 0.0)  # a boot id, and the clock at that boot
        if store:
            store.before_close = self._save_at_close
            POOL.reserve()  # while threads can still be started

    def now(self) -> Now:
        time, clock = datetime.now(UTC), self._host.clock()
        if not (self._next_flush and self._booted[0]):  # the boot is read once for changes that are stored together
            boot_id, began = boot.boot_id(self._host), clock - boot.uptime(self._host)
            self._booted = boot_id, min(began, self._booted[1]) if boot_id == self._booted[0] else began
        return Now(time, clock, self._booted[0], clock - self._booted[1])

    async def apply(self, step: Step) -> list[Event]:
        """Applies a step, and returns once that is stored and published. A cancellation doesn't stop it."""
        events = self._take(step)
        await asyncio.shield(self._flush_soon())
        return events

    def apply_soon(self, step: Step) -> None:
        """Applies a step, without waiting for it to be stored and published."""
        self._take(step)
        self._flush_soon()

    @property
    def for_hub(self) -> Verdict:
        """The verdict that the hub should have. While it is being asked, that has the new faults as capped."""
        return self.cap_question.proposed or self.verdict

    def begin_asking(self) -> None:
        """From now on, a verdict waits for the hub's answer. Until now, the node has stayed in for want of one."""
        self.cap_question.has_link = True
        if self.cap_question.is_open:
            self._flush_soon()

    async def wait_for_cap(self) -> None:
        """Returns once the verdict shows whether the node goes out, or after a few seconds."""
        await self.cap_question.wait_until_published(2 * (cap.ASK_FOR + STALL))

    def confirm_last_verdict(self) -> None:
        """Tells the gates that the hub still keeps the node in, in case the agent is away when they next ask."""
        if self.last_verdict and self._left and self._left[1].done():
            POOL.submit(self.last_verdict.touch, or_here=True)

    @contextlib.contextmanager
    def running_check(self) -> Iterator[None]:
        """Announces a result, so that those of one round are stored and published together."""
        self._running_checks += 1
        try:
            yield
        finally:
            self._running_checks -= 1
            if not self._running_checks:
                self._flush_now.set()

    async def record_event(self, code: str, message: str) -> None:
        """Puts an action of the agent into the history."""
        self.record_event_soon(code, message)
        await asyncio.shield(self._flush_soon())

    def record_event_soon(self, code: str, message: str) -> None:
        self.apply_soon(lambda record, _, now: RecordChange(record, [_action(now.time, code, message)]))

    async def remark(self, **texts: str) -> None:
        """Sets text fields of the verdict that are not the policy's business."""
        if any(self._remarks.get(name, "") != one_line(text, 1000) for name, text in texts.items()):
            self._remarks |= {name: one_line(text, 1000) for name, text in texts.items()}
            await self.apply(policy.advance)

    async def set_job_count(self, hold: Hold, jobs: JobCount) -> None:
        """Shows the count in the verdict, for as long as this hold lasts. That of a maintenance comes first."""
        if self._job_counts.get(_identity(hold), JobCount()) != jobs:
            self._job_counts[_identity(hold)] = jobs
            await self.apply(policy.advance)

    async def warn(self, code: str, message: str) -> None:
        """Gives a warning about the agent itself, which stands until it is given again with no message."""
        if bool(message) == (code in self._warnings):
            return
        if message:
            self._warnings[code] = _own_warning(one_line(message), code)
        else:
            del self._warnings[code]
        await self.record_event(code, one_line(message) or "it is mended")

    def next_change(self) -> asyncio.Event:
        """A flag that is set at the next event, or the next verdict that differs in more than its figures."""
        return self._changed

    async def verdicts(self) -> AsyncIterator[Verdict]:
        seen = None
        while True:
            changed = self._changed
            if (now := without_figures(self.verdict)) != seen:
                seen = now
                yield self.verdict
            await changed.wait()

    async def events(self, after: int) -> AsyncIterator[Event]:
        while True:
            changed = self._changed
            while events := await self.journal.read_after(after):
                for event in events:
                    yield event
                after = events[-1].id
            await changed.wait()

    def _take(self, step: Step) -> list[Event]:
        now = self.now()
        record, events = step(self.record, self.plan, now)
        if events:
            record = policy.mark_watching(record, now)
        if self.record.boot_id and record.boot_id != self.record.boot_id:
            for notes in self.notes.values():
                notes.rebooted()
        if record.cap != self.record.cap:
            self.cap_question.signal_change()
        self.record = record
        for event in [event for event in events if self._store and event.type is not EventType.JOB]:
            level = logging.WARNING if event.type is EventType.OPENED else logging.INFO
            about = " ".join(filter(None, (event.type, event.check, event.subject, event.code)))
            log.log(level, "%s", one_line(f"{about}: {event.message}", 2000))
        if events:
            self._flush_now.set()
        return self.journal.add(events)

    def _store_changed(self) -> None:
        self.verify_store = True
        self._flush_soon()

    def _flush_soon(self) -> asyncio.Task[None]:
        if not self._next_flush or self._next_flush.done():
            self._next_flush = asyncio.create_task(self._flush())
        return self._next_flush

    async def _flush(self) -> None:
        async with self._flushing:
            if self._running_checks and self.journal.last_id == self.journal.published:
                self._flush_now.clear()
                await set_or_after(self._flush_now, BATCH_FOR)
            self._next_flush = None
            for _ in range(2):  # a write that finds the store lost is made again, with the report of that
                self._report_losses()
                if self.cap_question.is_open:
                    await self._ask_hub()
                record, plan, last_id = self.record, self.plan, self.journal.last_id
                if write := self._begin_write():
                    await asyncio.wait([asyncio.wrap_future(write.problem)], timeout=STALL)
                if not write or self._end_write(write):
                    break
            if self._store:
                loop = asyncio.get_running_loop()
                self._store.watch(LOOK_EVERY, partial(loop.call_soon_threadsafe, self._store_changed))
            verdict = self._make_verdict(record, plan)
            standing = [*map(_identity, record.holds)]
            self._job_counts = {hold: jobs for hold, jobs in self._job_counts.items() if hold in standing}
            if standing and self._store:
                jobs = self._job_counts.get(standing[0])
                verdict = replace(verdict, jobs=jobs or (JobCount() if verdict.maintenance else None))
            await self._leave_verdict(verdict)
            news = last_id > self.journal.published or without_figures(verdict) != without_figures(self.verdict)
            news |= record.cap.patience != self._published_patience
            self.verdict, self.journal.published, self._published_patience = verdict, last_id, record.cap.patience
            if news or self.cap_question.proposed:
                self.cap_question.note_published()
                self._changed.set()
                self._changed = asyncio.Event()

    async def _ask_hub(self) -> None:
        """Holds a change back until the hub has said whether the node may go out. Without an answer, it goes."""
        if not await self.cap_question.ask(self._make_verdict(self.record, self.plan)):
            self._take(partial(cap.let_out, why="the hub did not answer"))
        self.journal.mark_capped([f for f in policy.open_faults(self.record, self.plan).values() if f.capped])

    def _make_verdict(self, record: Record, plan: Plan) -> Verdict:
        verdict = policy.verdict(record, plan, [*filter(None, [self.trouble]), *self._warnings.values()])
        return replace(verdict, **self._remarks)

    async def _leave_verdict(self, verdict: Verdict) -> None:
        """Writes the verdict for the gates to read while the agent is away, unless the last write is stuck."""
        content = without_figures(replace(verdict, checks=()))
        if self._left and (not self._left[1].done() or (self._left[0] == content and self._left[1].result())):
            return
        if self.last_verdict:
            self._left = content, POOL.submit(partial(self.last_verdict.write, verdict), or_here=True)
            await asyncio.wait([asyncio.wrap_future(self._left[1])], timeout=STALL)

    def _save_at_close(self) -> None:
        """Makes a last try to store what is only in memory. It blocks, for a limited time."""
        if not self._write or concurrent.futures.wait([self._write.problem], STALL).not_done:
            return
        self.record = policy.mark_watching(self.record, self.now(), stopping=True)
        self.verify_store = True
        for _ in range(2):
            self._report_losses()
            if write := self._begin_write():
                concurrent.futures.wait([write.problem], STALL)
            if not write or self._end_write(write):
                break

    def _report_losses(self) -> None:
        # The store's thread may be adding to the list.
        while self._store and self._store.losses and not (self._write and not self._write.problem.done()):
            message = one_line(f"{self._store.losses.pop(0)}; faults may be lost", 1000)
            finding = warned(Subject.NODE, "store-corrupt", message, Remedy.INVESTIGATE)
            self._take(partial(policy.report, finding=finding, by=AGENT, check=AGENT))
            self._saved, self.journal.saved = b"", 0  # all that is still in memory goes into the new store

    def _begin_write(self) -> _Write | None:
        """Starts to store the record and the new events, unless there is no need or the last write is stuck."""
        if not self._store or (self._write and not self._write.problem.done()):
            return None
        snapshot, left_out = _encode(self.record, self.notes)
        events = self.journal.unsaved()
        changed = bool(snapshot != self._saved or events or self.trouble)
        if not (changed or left_out or self.verify_store) and self._store.watched:
            return None
        self.verify_store = False
        problem = in_store_thread(partial(_save, self._store, snapshot, events, changed))
        self._write = _Write(snapshot, self.journal.last_id, left_out, problem)
        return self._write

    def _end_write(self, write: _Write) -> bool:
        """Takes note of how a write went. Returns False if it found the store lost."""
        assert self._store
        if write.problem.done() and self._store.losses:
            return False
        problem = write.problem.result() if write.problem.done() else "the disk does not answer"
        if problem:
            self._set_trouble(f"{problem}; a restart would lose what happens from now on", behind=True)
            return True
        self._saved = write.snapshot
        self.journal.saved = write.last_id
        if write.left_out:
            self._set_trouble(f"{write.left_out}; a restart would lose them", behind=False)
        elif self._store.on_reserve:
            self._set_trouble("the disk is full; nothing is lost until the store's reserve is used up", behind=False)
        else:
            self.trouble = None
        return True

    def _set_trouble(self, problem: str, behind: bool) -> None:
        assert self._store
        if not self.trouble or behind != self._behind:
            message = one_line(f"cannot write {self._store.path}{'' if behind else ' as usual'}: {problem}", 1000)
            is_news = not self.trouble or behind
            self.trouble, self._behind = _own_warning(message), behind
            if is_news:
                self.journal.add([_action(self.trouble.since, self.trouble.code, message)])
                log.error("%s", message)


def _save(store: Store, snapshot: bytes, events: list[Event], changed: bool) -> str | None:
    """Writes if there is news, or if somebody has changed the file. Returns why that failed, if it did."""
    try:
        if changed or not store.is_untouched():
            store.save(snapshot, events)
    except StoreError as error:
        return str(error)
    except Exception as error:  # not even a bug may cost the node its verdict
        return repr(error)
    return None


def _encode(record: Record, notes: dict[str, Notes]) -> tuple[bytes, str | None]:
    """The snapshot, and why anything was left out. One check's bad notes must not keep faults from being stored."""
    kept, left_out = {}, None
    try:
        return msgspec.json.encode(Snapshot(record.durable(), notes)), None
    except _NOT_JSON:
        for name, each in notes.items():
            try:
                msgspec.json.encode(each)
                kept[name] = each
            except _NOT_JSON as error:
                left_out = f"a check's notes are not JSON ({error!a})"
    # Unlike msgspec, this can replace a lone surrogate.
    text = json.dumps(msgspec.to_builtins(Snapshot(record.durable(), kept)), ensure_ascii=False)
    return text.encode(errors="replace"), left_out


def _identity(hold: Hold) -> Hold:
    """What stays the same while a test's or a repair's hold is renewed. A changed maintenance is a new one."""
    if hold.kind is HoldKind.MAINTENANCE:
        return hold
    return replace(hold, until=datetime.min, waiting=False)


def _action(time: datetime, code: str, message: str) -> Event:
    return Event(time=time, type=EventType.ACTION, code=code, message=message)


def _own_warning(message: str, code: str = "store-unwritable") -> Fault:
    return Fault(
        check=AGENT,
        subject=Subject.NODE,
        code=code,
        severity=Severity.WARNING,
        scope=Scope.NODE,
        remedy=Remedy.INVESTIGATE,
        message=message,
        since=datetime.now(UTC).replace(microsecond=0),
        clears_on=ClearsOn.PASSES,
        recovery="the next write that succeeds",
    )


def without_figures(verdict: Verdict) -> object:
    """The verdict without its messages and durations, for telling whether anything has changed."""
    faults = [replace(fault, message="", recovery="", evidence="") for fault in verdict.faults]
    checks = [(check.name, check.outcome) for check in verdict.checks]
    return (
        replace(
            verdict, reason=verdict.reason.rpartition(KEPT_IN)[2] if verdict.is_capped else "", faults=(), checks=()
        ),
        faults,
        checks,
    )
