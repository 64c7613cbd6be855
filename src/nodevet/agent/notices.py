"""The notifications of an agent that has no hub. Its outbox is a file beside the store."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from nodevet.agent.ledger import STALL, Ledger
from nodevet.errors import reason_of
from nodevet.model import State
from nodevet.notify.dispatcher import Dispatcher
from nodevet.notify.notice import Kind, Notice, TopicDetails
from nodevet.notify.outbox import Outbox, Progress
from nodevet.notify.sending import NotifySetup
from nodevet.notify.topics import OpenTopics, Topic
from nodevet.runtime.files import write_atomically
from nodevet.runtime.threads import in_thread

FILE = "notices.json"
T = TypeVar("T")
log = logging.getLogger(__name__)


class _OutboxFile(msgspec.Struct):
    told: dict[str, Topic] = {}
    notices: dict[str, Notice] = {}
    progress: dict[str, Progress] = {}


class Notifier:
    def __init__(self, ledger: Ledger, state_dir: Path, setup: NotifySetup) -> None:
        self.source = ledger.plan.node
        self._ledger = ledger
        self._path = state_dir / FILE
        self._setup = setup
        self._file = _OutboxFile()
        self._outbox_changed = asyncio.Event()
        self._saving = asyncio.Lock()
        self._write: asyncio.Future[None] | None = None
        self._write_failed = False

    async def reconcile(self) -> None:
        self._file = await in_thread(partial(_read, self._path))
        await Dispatcher(self, self._setup).reconcile()

    def now(self) -> datetime:
        return datetime.now(UTC)

    def open_topics(self) -> OpenTopics:
        verdict, found = self._ledger.verdict, OpenTopics()
        if verdict.maintenance or (verdict.state is State.PENDING and verdict.starting):
            return OpenTopics(held={self.source})
        for fault in [fault for fault in verdict.faults if fault.stops_work]:
            cause = " ".join(word for word in (fault.check, fault.subject, fault.code) if word != "node")
            details = TopicDetails(kind=Kind.FAULT, cause=cause, message=fault.message, remedy=fault.remedy)
            found.add(self.source, replace(details, since=fault.since))
        return found

    def read(self) -> tuple[Mapping[str, Topic], Mapping[str, Notice], Mapping[str, Progress]]:
        return self._file.told, self._file.notices, self._file.progress

    async def change(self, step: Callable[[Outbox], T]) -> T:
        """Changes the outbox and saves it. A full or hung disk stops no notification, which may be about that disk."""
        result = step(Outbox(self._file.told, self._file.notices, self._file.progress))
        async with self._saving:
            if not self._write or self._write.done():
                self._write = in_thread(partial(write_atomically, self._path, msgspec.json.encode(self._file)))
                await asyncio.wait([self._write], timeout=STALL)
            error = self._write.exception() if self._write.done() else TimeoutError("the disk does not answer")
        if isinstance(error, Exception) and not self._write_failed:
            log.warning("cannot write %s: %s; a restart may repeat or lose notifications", self._path, reason_of(error))
        self._write_failed = error is not None
        self._outbox_changed.set()
        self._outbox_changed = asyncio.Event()
        return result

    async def post(self, setup: NotifySetup) -> None:
        await self.change(lambda box: box.post(self.open_topics(), self.source, setup, self.now()))

    def next_topic_change(self) -> asyncio.Event:
        return self._ledger.next_change()

    def next_outbox_change(self) -> asyncio.Event:
        return self._outbox_changed


def _read(path: Path) -> _OutboxFile:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_OutboxFile)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        log.warning("cannot read %s, so open faults are told again: %s", path, error)
    return _OutboxFile()
