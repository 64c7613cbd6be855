"""Holds a new verdict back while the hub is asked whether the node may go out."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from nodevet.model import Verdict
from nodevet.policy.cap import ASK_FOR
from nodevet.policy.record import Cap, CapStage
from nodevet.runtime.waiting import set_or_after

log = logging.getLogger(__name__)


class CapQuestion:
    """Where the ledger and the link to the hub meet. `read_cap` gives the `cap` of the node's current record."""

    def __init__(self, read_cap: Callable[[], Cap]) -> None:
        self.proposed: Verdict | None = None  # what the hub is asked about, until the answer is published
        self.has_link = False  # the link to the hub runs, so an answer is worth waiting for
        self._read_cap = read_cap
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        """Whether a fault waits for the hub to say if the node may go out."""
        return self._read_cap().stage is CapStage.ASKING

    async def ask(self, verdict: Verdict) -> bool:
        """Offers the verdict to the link, and waits for the hub. Returns False if the hub took too long."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + ASK_FOR
        self.proposed = verdict
        self.signal_change()
        while self.has_link and self.is_open:
            if loop.time() >= deadline:
                log.warning("the hub has not said within %gs whether the node may go out, so it goes", ASK_FOR)
                return False
            await set_or_after(self._changed, deadline - loop.time())
        return True

    def note_published(self) -> None:
        self.proposed = None
        self.signal_change()

    async def wait_until_published(self, seconds: float) -> None:
        """Returns once the verdict shows whether the node goes out, or after this long."""
        if self.is_open or self.proposed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self.is_open or self.proposed:
                        await self._changed.wait()

    def next_change(self) -> asyncio.Event:
        """A flag that is set when the verdict for the hub or the record's `cap` next changes."""
        return self._changed

    def signal_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
