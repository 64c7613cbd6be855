"""The hub's event loop, which serves a large fleet's heartbeats in batches."""

import asyncio
import math
import selectors
import time

NAP_PER_CONNECTION, LONGEST_NAP = 2e-6, 0.02  # seconds
AWAKE_AFTER_WRITE = 0.1  # seconds
FEW = 500  # connections


class _BatchingSelector(selectors.EpollSelector):
    """Naps when there is nothing to do. To wake up for each heartbeat costs more than to answer it."""

    _wrote_at = -math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        connections = len(self.get_map())
        # A large answer goes out in many pieces, and must not wait before each.
        if timeout == 0 or connections <= FEW or time.monotonic() - self._wrote_at < AWAKE_AFTER_WRITE:
            ready = super().select(timeout)
        elif not (ready := super().select(0)):
            nap = min(connections * NAP_PER_CONNECTION, LONGEST_NAP, math.inf if timeout is None else timeout)
            time.sleep(nap)
            ready = super().select(None if timeout is None else timeout - nap)
        if any(events & selectors.EVENT_WRITE for _, events in ready):
            self._wrote_at = time.monotonic()
        return ready


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_BatchingSelector())
