"""Finds the nodes that have fallen silent. Heartbeats stay in memory; only a change is written."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial

from nodevet.config import Duration
from nodevet.hub import name_clashes, nodes, since
from nodevet.hub.outage import OutageBuffer
from nodevet.hub.records import CONNECTIONS, HUBS
from nodevet.hub.storage import HubStore, Transaction

LEASE = 10.0  # seconds after which the nodes of a hub that has stopped are monitored by all the others
RUSH, RUSH_WITHIN = 100, 5.0  # so many new streams within so many seconds mean that the fleet is reconnecting


class HeartbeatMonitor:
    def __init__(self, store: HubStore, outage: OutageBuffer, hub: str, silent_after: Duration) -> None:
        self.sessions: set[int] = set()  # of this hub's open streams
        self._store = store
        self._outage = outage
        self._hub = hub
        self._silent_after = silent_after
        self._deadlines: dict[str, float] = {}
        self._heard: dict[str, float] = {}  # unlike the deadlines, these are never moved
        self._arrivals: deque[float] = deque(maxlen=RUSH)
        self._last_stored = time.monotonic()
        self._disturbed = self._last_stored
        self._stopping = False

    @property
    def is_only_hub(self) -> bool:
        return self._store.view[HUBS].keys() <= {self._hub}

    @property
    def cut_off(self) -> bool:
        """Whether other hubs may have given us up, and be waiting for our nodes."""
        return not self.is_only_hub and time.monotonic() - self._last_stored > min(LEASE, self._silent_after)

    def record_hello(self, name: str) -> None:
        self._arrivals.append(time.monotonic())
        self.record_heartbeat(name)

    def record_heartbeat(self, name: str) -> None:
        self._heard[name] = now = time.monotonic()
        self._deadlines[name] = now + self._silent_after

    async def run(self) -> None:
        await self._outage.change(partial(since.record_alive, hub=self._hub))
        every, last = min(1.0, self._silent_after / 10), time.monotonic()
        while True:
            await asyncio.sleep(every)
            # While this hub was paused or overloaded, it heard no node. Without its database, it redirects them.
            gap, last = time.monotonic() - last - every, time.monotonic()
            isolated = bool(self._store.trouble) and not self.is_only_hub
            if gap > self._silent_after / 2 or isolated:  # agents have given up on us
                self._deadlines.clear()
                self._disturbed = last
            elif gap > self._silent_after / 8:
                self._deadlines = {name: deadline + gap for name, deadline in self._deadlines.items()}
            self._mark_unconfirmed(isolated)
            clashing = [name for name, conn in self._outage.unsaved[CONNECTIONS].items() if conn.streams]
            step = partial(self._update_records, overdue=self._find_overdue(last), clashing=clashing, noticed=last)
            if (await self._outage.change(step))[1]:
                self._last_stored = time.monotonic()

    def end_lease(self, tx: Transaction) -> None:
        """Tells the other hubs, and the next one, that this hub's streams are over."""
        self._stopping = True
        tx[HUBS].pop(self._hub, None)

    def _mark_unconfirmed(self, isolated: bool) -> None:
        """Marks the nodes that an isolated hub can't confirm: all but those on its own open streams."""
        conns, sessions = self._outage.unsaved[CONNECTIONS], () if self.cut_off else self.sessions
        elsewhere = [name for name, conn in conns.items() if conn.session not in sessions] if isolated else []
        self._outage.mark_unconfirmed(elsewhere)

    def _find_overdue(self, now: float) -> dict[str, int]:
        """Returns the session of each node whose heartbeat is overdue."""
        view = self._outage.unsaved
        others, overdue = self.other_live_hubs(view[HUBS], self._store.now()), {}
        # A handshake costs milliseconds, so a large fleet takes minutes to come back.
        rush = len(self._arrivals) == RUSH and now - self._arrivals[0] < RUSH_WITHIN
        cutoff = now - 5 * self._silent_after * rush
        for name, conn in view[CONNECTIONS].items():
            if not conn.hub or conn.hub in others:
                self._deadlines.pop(name, None)
            # A node that we know nothing of may first have to notice its loss, and wait before it connects.
            elif self._deadlines.setdefault(name, now + 1.5 * self._silent_after) < cutoff:
                overdue[name] = conn.session
        return overdue

    def other_live_hubs(self, hubs: Mapping[str, datetime], now: datetime) -> set[str]:
        return {hub for hub, until in hubs.items() if until > now and hub != self._hub}

    def _update_records(self, tx: Transaction, overdue: Mapping[str, int], clashing: list[str], noticed: float) -> None:
        """Renews this hub's lease, drops dead hubs and streams, and marks the overdue nodes as silent."""
        hubs, lease = tx[HUBS], timedelta(seconds=min(LEASE, self._silent_after))
        if self._store.database.shared and not self._stopping and hubs.get(self._hub, tx.now) < tx.now + lease * 0.7:
            hubs[self._hub] = tx.now + lease
        since.record_alive(tx, self._hub)
        for hub in [hub for hub, until in hubs.items() if until < tx.now]:
            del hubs[hub]
        others = self.other_live_hubs(hubs, tx.now)
        steady = noticed - self._disturbed > self._silent_after  # else agents may still be on their way back
        for name in clashing:
            timeout = timedelta(seconds=self._silent_after / 2) if steady else None
            name_clashes.drop_dead_streams(tx, name, self._hub, others, self.sessions, timeout)
        for name, session in overdue.items():
            conn = tx[CONNECTIONS][name]
            if conn.session == session and conn.hub not in others and self._deadlines.get(name, noticed) < noticed:
                clock = self._heard.get(name) if conn.hub == self._hub else None
                heard = tx.now - timedelta(seconds=time.monotonic() - clock) if clock else None
                at_latest = tx.now - timedelta(seconds=self._silent_after)
                nodes.mark_silent(tx, name, self._silent_after, since.find_last_heard(tx, conn, heard, at_latest))
