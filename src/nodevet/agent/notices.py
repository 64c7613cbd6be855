"""What an agent with no hub tells people of. Its outbox is a file beside the store."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from nodevet.agent.ledger import STALL, Ledger
from nodevet.model import State
from nodevet.notify.courier import Courier
from nodevet.notify.notice import Kind, Matter, Notice
from nodevet.notify.outbox import Outbox, Progress
from nodevet.notify.sending import Mailing
from nodevet.notify.topics import OpenTopics, Topic
from nodevet.runtime.files import write_atomically
from nodevet.runtime.threads import in_thread

FILE = "notices.json"
T = TypeVar("T")
log = logging.getLogger(__name__)


class _Kept(msgspec.Struct):
    told: dict[str, Topic] = {}
    notices: dict[str, Notice] = {}
    progress: dict[str, Progress] = {}


class Notifier:
    def __init__(self, ledger: Ledger, state_dir: Path, mailing: Mailing) -> None:
        self.source = ledger.plan.node
        self._ledger, self._path, self._mailing = ledger, state_dir / FILE, mailing
        self._kept = _Kept()
        self._mail = asyncio.Event()
        self._saving = asyncio.Lock()
        self._write: asyncio.Future[str] | None = None
        self._trouble = ""

    async def reconcile(self) -> None:
        self._kept = await in_thread(partial(_read, self._path))
        await Courier(self, self._mailing).reconcile()

    def now(self) -> datetime:
        return datetime.now(UTC)

    def survey(self) -> OpenTopics:
        verdict, found = self._ledger.verdict, OpenTopics()
        if verdict.maintenance or verdict.state is State.PENDING:
            return OpenTopics(held={self.source})
        for fault in [fault for fault in verdict.faults if fault.stops_work]:
            cause = " ".join(word for word in (fault.check, fault.subject, fault.code) if word != "node")
            found.add(self.source, Matter(kind=Kind.FAULT, cause=cause, message=fault.message, remedy=fault.remedy))
        return found

    def read(self) -> tuple[Mapping[str, Topic], Mapping[str, Notice], Mapping[str, Progress]]:
        return self._kept.told, self._kept.notices, self._kept.progress

    async def change(self, step: Callable[[Outbox], T]) -> T:
        """A disk that is full or hangs stops no notification: that may be the very news."""
        result = step(Outbox(self._kept.told, self._kept.notices, self._kept.progress))
        async with self._saving:
            if not self._write or self._write.done():
                self._write = in_thread(partial(_write, self._path, msgspec.json.encode(self._kept)))
                await asyncio.wait([self._write], timeout=STALL)
            trouble = self._write.result() if self._write.done() else "the disk does not answer"
        if trouble and not self._trouble:
            log.warning("cannot write %s: %s; a restart may repeat or lose notifications", self._path, trouble)
        self._trouble = trouble
        self._mail.set()
        self._mail = asyncio.Event()
        return result

    async def post(self, mailing: Mailing) -> None:
        await self.change(lambda box: box.post(self.survey(), self.source, mailing, self.now()))

    def next_news(self) -> asyncio.Event:
        return self._ledger.next_change()

    def next_mail(self) -> asyncio.Event:
        return self._mail


def _read(path: Path) -> _Kept:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Kept)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        log.warning("cannot read %s, so open faults are told again: %s", path, error)
    return _Kept()


def _write(path: Path, data: bytes) -> str:
    """Why it failed, or ""."""
    try:
        write_atomically(path, data)
    except OSError as error:
        return str(error.strerror)
    return ""
