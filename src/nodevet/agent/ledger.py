"""Applies the policy, stores the result, and only then lets anyone see it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.journal import Journal
from nodevet.agent.snapshot import Snapshot
from nodevet.agent.store import Store
from nodevet.checks import warned
from nodevet.checks.notes import Notes
from nodevet.host import Host, boot
from nodevet.host.threads import in_thread
from nodevet.model import AGENT, ClearsOn, Event, EventType, Fault, Remedy, Scope, Severity, Subject, Verdict, one_line
from nodevet.policy import Change, Now, Plan, Record

STALL = 2.0  # seconds that a verdict waits for a slow disk
Step = Callable[[Record, Plan, Now], Change]
log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, plan: Plan, host: Host, store: Store | None = None, start: Snapshot | None = None) -> None:
        snapshot, last_id = store.load() if store else (start or Snapshot(), 0)
        self.plan = plan
        self.record = snapshot.record
        self.notes: dict[str, Notes] = snapshot.notes
        self.journal = Journal(store, last_id)
        self.trouble: Fault | None = None  # why the store is behind
        self._remarks: dict[str, str] = {}
        self._warnings: dict[str, Fault] = {}
        self.verdict = policy.verdict(self.record, plan)
        self._host = host
        self._store = store
        self._saved = b""
        self._write: asyncio.Future[None] | None = None
        self._flushing = asyncio.Lock()
        self._next_flush: asyncio.Task[None] | None = None  # shared by all changes that are made before it begins
        self._changed = asyncio.Event()
        self._booted = ("", 0.0)  # a boot id, and the clock at that boot

    def now(self) -> Now:
        boot_id, time, clock = boot.boot_id(self._host), datetime.now(UTC), self._host.clock()
        began = clock - boot.uptime(self._host)
        self._booted = boot_id, min(began, self._booted[1]) if boot_id == self._booted[0] else began
        return Now(time, clock, boot_id, clock - self._booted[1])

    async def apply(self, step: Step) -> list[Event]:
        """Returns once the change is stored and published. Its caller's cancellation doesn't stop that."""
        events = self._take(step)
        if not self._next_flush or self._next_flush.done():
            self._next_flush = asyncio.create_task(self._flush())
        await asyncio.shield(self._next_flush)
        return events

    async def tell(self, code: str, message: str) -> None:
        """Puts an action of the agent into the history."""
        await self.apply(lambda record, _, now: Change(record, [_action(now.time, code, message)]))

    async def remark(self, **texts: str) -> None:
        """Sets text fields of the verdict that are not the policy's business."""
        if any(self._remarks.get(name, "") != one_line(text, 1000) for name, text in texts.items()):
            self._remarks |= {name: one_line(text, 1000) for name, text in texts.items()}
            await self.apply(policy.advance)

    async def warn(self, code: str, message: str) -> None:
        """A warning about the agent itself, which stands until it is given again with no message."""
        if bool(message) == (code in self._warnings):
            return
        if message:
            self._warnings[code] = _unwritable(one_line(message), code)
        else:
            del self._warnings[code]
        await self.tell(code, one_line(message) or "it is mended")

    def next_change(self) -> asyncio.Event:
        """Set at the next event, or the next verdict that differs in more than its figures."""
        return self._changed

    async def verdicts(self) -> AsyncIterator[Verdict]:
        seen = None
        while True:
            changed = self._changed
            if (now := gist(self.verdict)) != seen:
                seen = now
                yield self.verdict
            await changed.wait()

    async def events(self, after: int) -> AsyncIterator[Event]:
        while True:
            changed = self._changed
            while events := await self.journal.after(after):
                for event in events:
                    yield event
                after = events[-1].id
            await changed.wait()

    def _take(self, step: Step) -> list[Event]:
        record, events = step(self.record, self.plan, self.now())
        if self.record.boot_id and record.boot_id != self.record.boot_id:
            for notes in self.notes.values():
                notes.rebooted()
        self.record = record
        for event in [event for event in events if self._store and event.type is not EventType.JOB]:
            level = logging.WARNING if event.type is EventType.OPENED else logging.INFO
            about = " ".join(filter(None, (event.type, event.check, event.subject, event.code)))
            log.log(level, "%s: %s", about, event.message)
        return self.journal.add(events)

    async def _flush(self) -> None:
        async with self._flushing:
            self._next_flush = None
            while self._store and self._store.set_aside:
                message = f"the store was corrupt and is now {self._store.set_aside.pop()}; faults may be lost"
                finding = warned(Subject.NODE, "store-corrupt", message, Remedy.INVESTIGATE)
                self._take(partial(policy.report, finding=finding, by=AGENT, check=AGENT))
            record, plan, last_id = self.record, self.plan, self.journal.last_id
            await self._save(record, last_id)
            verdict = policy.verdict(record, plan, [*filter(None, [self.trouble]), *self._warnings.values()])
            verdict = replace(verdict, **self._remarks)
            news = last_id > self.journal.published or gist(verdict) != gist(self.verdict)
            self.verdict, self.journal.published = verdict, last_id
            if news:
                self._changed.set()
                self._changed = asyncio.Event()

    async def _save(self, record: Record, last_id: int) -> None:
        store = self._store
        if not store or (self._write and not self._write.done()):
            return
        problem: object
        try:
            snapshot, events = msgspec.json.encode(Snapshot(record.durable(), self.notes)), self.journal.unsaved()
        except (TypeError, ValueError, OverflowError) as error:  # a check's notes must not freeze the verdict
            problem = f"a check's notes are not JSON ({error!a})"
        else:
            if snapshot == self._saved and not events and not self.trouble:
                return
            self._write = in_thread(lambda: store.save(snapshot, events))
            await asyncio.wait([self._write], timeout=STALL)
            problem = self._write.exception() if self._write.done() else "the disk does not answer"
        if not problem:
            self._saved, self.journal.saved, self.trouble = snapshot, last_id, None
        elif not self.trouble:
            message = f"cannot write {store.path}: {problem}; a restart would lose what happens from now on"
            self.trouble = _unwritable(message)
            self.journal.add([_action(self.trouble.since, self.trouble.code, message)])
            log.error("%s", message)


def _action(time: datetime, code: str, message: str) -> Event:
    return Event(time=time, type=EventType.ACTION, code=code, message=message)


def _unwritable(message: str, code: str = "store-unwritable") -> Fault:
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


def gist(verdict: Verdict) -> object:
    """A verdict without its figures."""
    faults = [replace(fault, message="", recovery="", evidence="") for fault in verdict.faults]
    checks = [(check.name, check.outcome) for check in verdict.checks]
    return replace(verdict, reason="", faults=(), checks=()), faults, checks
