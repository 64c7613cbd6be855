"""Groups changes into notifications, and delivers them to each target."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Protocol, TypeVar

from nodevet.errors import NoAnswer
from nodevet.notify import outbox, sending
from nodevet.notify.notice import Notice
from nodevet.notify.options import Target
from nodevet.notify.outbox import Outbox, Progress
from nodevet.notify.sending import DeliveryError, NotifySetup
from nodevet.notify.topics import OpenTopics, Topic, compare
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

T = TypeVar("T")
log = logging.getLogger(__name__)


class OutboxStore(Protocol):
    """Keeps the outbox, and knows what is wrong now. The hub has one, and so has an agent without a hub."""

    source: str

    def now(self) -> datetime: ...

    def open_topics(self) -> OpenTopics: ...

    def read(self) -> tuple[Mapping[str, Topic], Mapping[str, Notice], Mapping[str, Progress]]: ...

    async def change(self, step: Callable[[Outbox], T]) -> T:
        """Runs a step on the outbox, and returns once that is stored. Raises `NoAnswer` if nothing was changed."""

    async def post(self, setup: NotifySetup) -> None:
        """Calls `Outbox.post` with open topics that are as fresh as the outbox."""

    def next_topic_change(self) -> asyncio.Event:
        """Returns an event that is set when the open topics may have changed."""

    def next_outbox_change(self) -> asyncio.Event:
        """Returns an event that is set when the outbox changes."""


class Dispatcher:
    def __init__(self, store: OutboxStore, setup: NotifySetup) -> None:
        self._store = store
        self._setup = setup
        self._options = setup.options

    async def reconcile(self) -> None:
        """Collects changes and delivers notifications, until it is cancelled."""
        log.info("notifications go to %s", ", ".join(target.name for target in self._setup.targets))
        async with asyncio.TaskGroup() as group:
            group.create_task(_repeat(self._collect_changes))
            for target in self._setup.targets:
                group.create_task(_repeat(partial(self._deliver, target)))

    async def _collect_changes(self) -> None:
        changed, open_topics, told = self._store.next_topic_change(), self._store.open_topics(), self._store.read()[0]
        if compare(told, open_topics)[0] != told:
            await asyncio.sleep(self._options.group_for)
            await self._store.post(self._setup)
        else:
            await set_or_after(changed, open_topics.due)
            await asyncio.sleep(min(1.0, self._options.group_for / 10))  # a busy fleet is not compared more often

    async def _deliver(self, target: Target) -> None:
        store, options, name = self._store, self._options, target.name
        changed, (_, notices, progress) = store.next_outbox_change(), store.read()
        if (pause := outbox.seconds_until_due(progress.get(name), notices, options, store.now())) != 0:
            return await set_or_after(changed, pause)
        before = progress[name]
        claimed = await store.change(lambda box: box.claim(name, options, store.now()))
        if lost := store.read()[2].get(name, before).dropped - before.dropped:
            log.error("dropped %d notifications for %s, which were too old or too many", lost, name)
        if not claimed:
            return await asyncio.sleep(0.05)
        number, notice = claimed
        try:
            await in_thread(partial(sending.send, target, notice, options.timeout))
        except DeliveryError as error:
            if error.permanent:
                log.error("dropped a notification for %s: %s", name, error.reason)
                return await store.change(lambda box: box.mark_done(name, number, dropped=True))
            level = logging.DEBUG if before.failures % 12 else logging.WARNING
            log.log(level, "cannot notify %s, and will try again: %s", name, error.reason)
            return await store.change(lambda box: box.postpone(name, options, store.now()))
        log.info("notified %s: %s", name, notice.title)
        return await store.change(lambda box: box.mark_done(name, number))


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except NoAnswer:  # the store says so itself
            await asyncio.sleep(1)
        except Exception:  # a bug here must not end the service
            log.exception("notifications failed, and start again")
            await asyncio.sleep(10)
