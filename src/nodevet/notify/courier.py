"""Gathers changes into notifications, and takes them to each target."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Protocol, TypeVar

from nodevet.errors import NoAnswer
from nodevet.notify import REFUSED, outbox, sending
from nodevet.notify.notice import Notice
from nodevet.notify.options import Target
from nodevet.notify.outbox import Outbox, Progress
from nodevet.notify.sending import Mailing
from nodevet.notify.topics import OpenTopics, Topic, compare
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

T = TypeVar("T")
log = logging.getLogger(__name__)


class OutboxStore(Protocol):
    """Where the outbox is kept, and what is surveyed: a hub's store, or an agent."""

    source: str

    def now(self) -> datetime: ...

    def survey(self) -> OpenTopics: ...

    def read(self) -> tuple[Mapping[str, Topic], Mapping[str, Notice], Mapping[str, Progress]]: ...

    async def change(self, step: Callable[[Outbox], T]) -> T:
        """Returns once it is stored. Raises `NoAnswer` if nothing was changed."""

    async def post(self, mailing: Mailing) -> None:
        """`Outbox.post`, with a survey that is as fresh as the outbox."""

    def next_news(self) -> asyncio.Event:
        """Set when the survey may differ."""

    def next_mail(self) -> asyncio.Event:
        """Set when the outbox changes."""


class Courier:
    def __init__(self, desk: OutboxStore, mailing: Mailing) -> None:
        self._desk = desk
        self._mailing = mailing
        self._options = mailing.options

    async def reconcile(self) -> None:
        """For ever."""
        log.info("notifications go to %s", ", ".join(target.name for target in self._mailing.targets))
        async with asyncio.TaskGroup() as group:
            group.create_task(_repeat(self._gather))
            for target in self._mailing.targets:
                group.create_task(_repeat(partial(self._deliver, target)))

    async def _gather(self) -> None:
        news, survey, told = self._desk.next_news(), self._desk.survey(), self._desk.read()[0]
        if compare(told, survey)[0] != told:
            await asyncio.sleep(self._options.group_for)
            await self._desk.post(self._mailing)
        else:
            await set_or_after(news, survey.due)
            await asyncio.sleep(min(1.0, self._options.group_for / 10))  # a busy fleet is not surveyed more often

    async def _deliver(self, target: Target) -> None:
        desk, options, name = self._desk, self._options, target.name
        mail, (_, notices, progress) = desk.next_mail(), desk.read()
        if (pause := outbox.pause(progress.get(name), notices, options, desk.now())) != 0:
            return await set_or_after(mail, pause)
        before = progress[name]
        claimed = await desk.change(lambda box: box.claim(name, options, desk.now()))
        if lost := desk.read()[2].get(name, before).dropped - before.dropped:
            log.error("dropped %d notifications for %s, which were too old or too many", lost, name)
        if not claimed:
            return await asyncio.sleep(0.05)
        number, notice = claimed
        problem = await in_thread(partial(sending.send, target, notice, options.timeout))
        if problem.startswith(REFUSED):
            log.error("dropped a notification for %s: %s", name, problem)
        elif problem:
            level = logging.DEBUG if before.failures % 12 else logging.WARNING
            log.log(level, "cannot notify %s, and will try again: %s", name, problem)
            return await desk.change(lambda box: box.postpone(name, options, desk.now()))
        else:
            log.info("notified %s: %s", name, notice.title)
        return await desk.change(lambda box: box.settle(name, number, dropped=bool(problem)))


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except NoAnswer:  # the store says so itself
            await asyncio.sleep(1)
        except Exception:  # a bug here must not end the service
            log.exception("notifications failed, and start again")
            await asyncio.sleep(10)
