"""Finds the nodes that have fallen silent. Heartbeats stay in memory; only a change is written."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial

from nodevet.config import Duration
from nodevet.hub import namesakes, nodes
from nodevet.hub.outage import Outage
from nodevet.hub.records import HUBS, TIES
from nodevet.hub.storage import HubStore, Turn

LEASE = 10.0  # seconds after which the nodes of a hub that has stopped are everybody's to watch
CROWD, CROWD_WITHIN = 100, 5.0  # new streams, and seconds


class Watch:
    def __init__(self, store: HubStore, outage: Outage, hub: str, silent_after: Duration) -> None:
        self.sessions: set[int] = set()  # of this hub's open streams
        self._store = store
        self._outage = outage
        self._hub = hub
        self._silent_after = silent_after
        self._deadlines: dict[str, float] = {}
        self._arrivals: deque[float] = deque(maxlen=CROWD)
        self._judged = self._disturbed = time.monotonic()

    @property
    def alone(self) -> bool:
        return self._store.view[HUBS].keys() <= {self._hub}

    @property
    def cut_off(self) -> bool:
        """Whether other hubs may have given us up, and be waiting for our nodes."""
        return not self.alone and time.monotonic() - self._judged > min(LEASE, self._silent_after)

    def greet(self, name: str) -> None:
        self._arrivals.append(time.monotonic())
        self.hear(name)

    def hear(self, name: str) -> None:
        self._deadlines[name] = time.monotonic() + self._silent_after

    async def attend(self) -> None:
        every, last = min(1.0, self._silent_after / 10), time.monotonic()
        while True:
            await asyncio.sleep(every)
            # While we were paused or swamped no node could be heard. Without our database, we send them to other hubs.
            gap, last = time.monotonic() - last - every, time.monotonic()
            blind = bool(self._store.trouble) and not self.alone
            if gap > self._silent_after / 2 or blind:  # agents have given up on us
                self._deadlines.clear()
                self._disturbed = last
            elif gap > self._silent_after / 8:
                self._deadlines = {name: deadline + gap for name, deadline in self._deadlines.items()}
            self._doubt(blind)
            shared = [name for name, tie in self._outage.unsaved[TIES].items() if tie.streams]
            judge = partial(self._judge, overdue=self._overdue(last), shared=shared, noticed=last)
            if (await self._outage.change(judge, judge))[1]:
                self._judged = time.monotonic()

    def _doubt(self, blind: bool) -> None:
        """Without the database we know only of our own open streams, and we soon end those."""
        ties, sessions = self._outage.unsaved[TIES], () if self.cut_off else self.sessions
        self._outage.doubt([name for name, tie in ties.items() if tie.session not in sessions] if blind else ())

    def _overdue(self, now: float) -> dict[str, int]:
        view = self._outage.unsaved
        others, overdue = self.others(view[HUBS], self._store.now()), {}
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

    def others(self, hubs: Mapping[str, datetime], now: datetime) -> set[str]:
        return {hub for hub, until in hubs.items() if until > now and hub != self._hub}

    def _judge(self, turn: Turn, overdue: Mapping[str, int], shared: list[str], noticed: float) -> None:
        hubs, lease = turn[HUBS], timedelta(seconds=min(LEASE, self._silent_after))
        if self._store.database.shared and hubs.get(self._hub, turn.now) < turn.now + lease * 0.7:
            hubs[self._hub] = turn.now + lease
        for hub in [hub for hub, until in hubs.items() if until < turn.now]:
            del hubs[hub]
        others = self.others(hubs, turn.now)
        steady = noticed - self._disturbed > self._silent_after  # else agents may still be on their way back
        for name in shared:
            patience = timedelta(seconds=self._silent_after / 2) if steady else None
            namesakes.tidy(turn, name, self._hub, others, self.sessions, patience)
        for name, session in overdue.items():
            tie = turn[TIES][name]
            if tie.session == session and tie.hub not in others and self._deadlines.get(name, noticed) < noticed:
                nodes.fall_silent(turn, name, self._silent_after)
