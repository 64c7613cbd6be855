"""The hub's event loop, which serves a large fleet's heartbeats in batches."""

import asyncio
import selectors
import time

NAP_PER_CONNECTION, LONGEST_NAP = 2e-6, 0.02  # seconds
FEW = 500  # connections


class _BatchingSelector(selectors.EpollSelector):
    """Naps when there is nothing to do. To wake up for each heartbeat costs more than to answer it."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 or (connections := len(self.get_map())) <= FEW:
            return super().select(timeout)
        if ready := super().select(0):
            return ready
        nap = min(connections * NAP_PER_CONNECTION, LONGEST_NAP, LONGEST_NAP if timeout is None else timeout)
        time.sleep(nap)
        return super().select(None if timeout is None else timeout - nap)


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_BatchingSelector())
