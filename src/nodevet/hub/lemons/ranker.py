"""Computes the ranking in a thread, and caches it."""

import asyncio
import heapq
import math
import time
from datetime import datetime
from functools import partial

import sqlalchemy as sa
from msgspec.structs import replace

from nodevet.api.insights import Lemons
from nodevet.hub.lemons import faults, jobs, scores
from nodevet.hub.lemons.tallies import DAY
from nodevet.hub.options import HubOptions
from nodevet.hub.records import NODES
from nodevet.hub.storage import HubStore

DAYS = 28
SUSPECTS = 300  # nodes whose jobs get a close look
CACHE_FACTOR = 20  # a ranking is kept for this many times as long as it took, so that asking often costs little
LONGEST_CACHE = 60.0  # seconds
MAX_WAIT = 0.5  # seconds that a caller waits for a new ranking, if there is an old one
_Excesses = dict[str, tuple[float, float]]


class Ranker:
    def __init__(self, store: HubStore, options: HubOptions) -> None:
        self._store = store
        self._options = options
        self._latest: Lemons | None = None
        self._due = 0.0
        self._work: asyncio.Task[Lemons] | None = None
        self._settled: tuple[jobs.Totals, _Excesses] = {}, {}  # the days before today, which seldom change

    async def ranking(self) -> Lemons:
        if time.monotonic() >= self._due and (not self._work or self._work.done()):
            self._work = asyncio.create_task(self._renew())
            self._work.add_done_callback(lambda work: work.cancelled() or work.exception())  # nobody may be waiting
        assert self._work
        await asyncio.wait([self._work], timeout=MAX_WAIT if self._latest else None)
        lemons = self._latest if self._latest and not self._work.done() else self._work.result()
        return replace(lemons, lemons=tuple(each for each in lemons.lemons if each.node in self._store.view[NODES]))

    async def _renew(self) -> Lemons:
        began, nodes = time.monotonic(), set(self._store.view[NODES])
        self._latest = await self._store.read(partial(self.compute, nodes=nodes, now=self._store.now()))
        self._due = time.monotonic() + min(LONGEST_CACHE, CACHE_FACTOR * (time.monotonic() - began))
        return self._latest

    def compute(self, connection: sa.Connection, nodes: set[str], now: datetime) -> Lemons:
        today = int(now.timestamp() // DAY)
        days = range(today - DAYS + 1, today + 1)
        totals = jobs.totals(connection, days)
        if (before := {key: count for key, count in totals.items() if key[0] < today}) != self._settled[0]:
            self._settled = before, _summed(connection, days[:-1], {})
        excesses = _summed(connection, days[-1:], dict(self._settled[1]))
        suspects = [
            (excess / math.sqrt(spread + 1), name)
            for name, (excess, spread) in excesses.items()
            if excess > 0 and name in nodes
        ]
        outcomes = jobs.compare(connection, [name for _, name in heapq.nlargest(SUSPECTS, suspects)], days, totals)
        tallies = (tally for day in days for tally in faults.read_tallies(connection, day))
        histories = faults.histories(tallies, self._options)
        return Lemons(days=DAYS, time=now, lemons=tuple(scores.rank(nodes, histories, outcomes)))


def _summed(connection: sa.Connection, days: range, sums: _Excesses) -> _Excesses:
    for day in days:
        for name, excess, spread in jobs.excesses(connection, day):
            old = sums.get(name, (0, 0))
            sums[name] = old[0] + excess, old[1] + spread
    return sums
