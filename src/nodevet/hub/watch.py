"""Finds the nodes that have fallen silent. Heartbeats stay in memory; only a change is written."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial

from nodevet.agent.store import StoreError
from nodevet.config import Duration
from nodevet.hub import nodes
from nodevet.hub.records import HUBS, TIES
from nodevet.hub.storage import Store, Turn

LEASE = 10.0  # seconds after which the nodes of a hub that has stopped are everybody's to watch
CROWD, CROWD_WITHIN = 100, 5.0  # new streams, and seconds


class Watch:
    def __init__(self, store: Store, hub: str, silent_after: Duration) -> None:
        self._store = store
        self._hub = hub
        self._silent_after = silent_after
        self._deadlines: dict[str, float] = {}
        self._arrivals: deque[float] = deque(maxlen=CROWD)
        self._judged = time.monotonic()

    @property
    def cut_off(self) -> bool:
        """Whether other hubs may have given us up, and be waiting for our nodes."""
        alone = self._store.view[HUBS].keys() <= {self._hub}
        return not alone and time.monotonic() - self._judged > min(LEASE, self._silent_after)

    def greet(self, name: str) -> None:
        self._arrivals.append(time.monotonic())
        self.hear(name)

    def hear(self, name: str) -> None:
        self._deadlines[name] = time.monotonic() + self._silent_after

    async def attend(self) -> None:
        every, last = min(1.0, self._silent_after / 10), time.monotonic()
        while True:
            await asyncio.sleep(every)
            # While we were paused, swamped or without our database, no node could be heard.
            gap, last = time.monotonic() - last - every, time.monotonic()
            if gap > self._silent_after / 2 or self._store.trouble:  # agents have given up on us
                self._deadlines.clear()
            elif gap > self._silent_after / 8:
                self._deadlines = {name: deadline + gap for name, deadline in self._deadlines.items()}
            with contextlib.suppress(StoreError):
                await self._store.change(partial(self._judge, overdue=self._overdue(last), noticed=last))
                self._judged = time.monotonic()

    def _overdue(self, now: float) -> dict[str, int]:
        view = self._store.view
        others, overdue = self._others(view[HUBS], self._store.now()), {}
        # A handshake costs milliseconds, so a large fleet takes minutes to come back.
        crowded = len(self._arrivals) == CROWD and now - self._arrivals[0] < CROWD_WITHIN
        cutoff = now - 5 * self._silent_after * crowded
        for name, tie in view[TIES].items():
            if not tie.hub or tie.hub in others:
                self._deadlines.pop(name, None)
            # A node that we know nothing of may first have to notice its loss, and wait its turn to come back.
            elif self._deadlines.setdefault(name, now + 1.5 * self._silent_after) < cutoff:
                overdue[name] = tie.session
        return overdue

    def _others(self, hubs: Mapping[str, datetime], now: datetime) -> set[str]:
        return {hub for hub, until in hubs.items() if until > now and hub != self._hub}

    def _judge(self, turn: Turn, overdue: Mapping[str, int], noticed: float) -> None:
        hubs, lease = turn[HUBS], timedelta(seconds=min(LEASE, self._silent_after))
        if self._store.database.shared and hubs.get(self._hub, turn.now) < turn.now + lease * 0.7:
            hubs[self._hub] = turn.now + lease
        for hub in [hub for hub, until in hubs.items() if until < turn.now]:
            del hubs[hub]
        others = self._others(hubs, turn.now)
        for name, session in overdue.items():
            tie = turn[TIES][name]
            if tie.session == session and tie.hub not in others and self._deadlines.get(name, noticed) < noticed:
                nodes.fall_silent(turn, name, self._silent_after)
