"""Turns the counts into a ranking. Each part of a score says how unlikely a count is for a node like its peers."""

import asyncio
import heapq
import math
import time
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import partial

import sqlalchemy as sa
from msgspec.structs import replace

from nodevet.api.insights import Lemon, Lemons
from nodevet.hub.lemons import faults, jobs
from nodevet.hub.lemons.faults import FaultHistory
from nodevet.hub.lemons.jobs import Comparison, Outcomes
from nodevet.hub.lemons.tallies import DAY
from nodevet.hub.records import NODES
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import HubStore

DAYS = 28
SUSPECTS = 300  # nodes whose jobs get a close look
CACHE_FACTOR = 20  # a ranking is kept for this many times as long as it took, so that asking often costs little
LONGEST_CACHE = 60.0  # seconds
MAX_WAIT = 0.5  # seconds that a caller waits for a new ranking, if there is an old one
THRESHOLD = 4.5  # this and the weights were chosen on seeds 0 to 9 of tests/lemon_fleet.py
USUAL = 0.3  # the least that is expected of any count: in a spotless fleet, one failure is still only bad luck
# A failure brings Xids and a repair with it, so those count for less.
WEIGHTS = (1.0, 0.3, 0.1)  # times taken out, Xids, repairs
MENTION_JOBS_FROM = 2.0
_Excesses = dict[str, tuple[float, float]]


class Ranker:
    """Computes the ranking in a thread, and caches it."""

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
        worst = heapq.nlargest(SUSPECTS, suspects)
        outcomes = {name: jobs.compare(jobs.totals(connection, days, name), totals) for _, name in worst}
        tallies = (tally for day in days for tally in faults.read_tallies(connection, day))
        histories = faults.histories(tallies, self._options)
        return Lemons(days=DAYS, time=now, lemons=tuple(_rank(nodes, histories, outcomes)))


def _summed(connection: sa.Connection, days: range, sums: _Excesses) -> _Excesses:
    for day in days:
        for name, excess, spread in jobs.excesses(connection, day):
            old = sums.get(name, (0, 0))
            sums[name] = old[0] + excess, old[1] + spread
    return sums


def _rank(
    nodes: Collection[str], histories: Mapping[str, FaultHistory], outcomes: Mapping[str, Outcomes]
) -> list[Lemon]:
    counts = {name: (p.outs.total(), len(p.xids), p.repairs) for name, p in histories.items() if name in nodes}
    sums = [sum(each[part] for each in counts.values()) for part in range(len(WEIGHTS))]
    lemons = []
    for name in counts.keys() | outcomes.keys():
        own = counts.get(name, (0, 0, 0))
        usual = [(total - count) / max(1, len(nodes) - 1) for total, count in zip(sums, own, strict=True)]
        score = sum(w * _surprise(count, max(USUAL, mean)) for w, count, mean in zip(WEIGHTS, own, usual, strict=True))
        ran = outcomes.get(name)
        for_jobs = _jobs_surprise(ran.weighed) if ran else 0
        if score + for_jobs >= THRESHOLD:
            reasons = _faults(histories.get(name, FaultHistory()), usual[0])
            if ran and for_jobs >= MENTION_JOBS_FROM:
                reasons.insert(0 if for_jobs > score else len(reasons), _jobs(ran.plain))
            lemons.append(Lemon(node=name, score=round(score + for_jobs, 1), reasons=tuple(reasons)))
    return sorted(lemons, key=lambda lemon: (-lemon.score, lemon.node))


def _surprise(seen: float, expected: float) -> float:
    """The log-likelihood ratio of a Poisson count."""
    return seen * math.log(seen / expected) - (seen - expected) if seen > expected else 0.0


def _jobs_surprise(ran: Comparison) -> float:
    """The log-likelihood ratio of a binomial count."""
    expected = ran.expected + 1  # the peers' rate is an estimate, and may be 0
    if ran.failed <= expected:
        return 0.0
    pairs = (ran.failed, expected), (ran.jobs - ran.failed, ran.jobs - expected)
    return sum(seen * math.log(seen / usual) for seen, usual in pairs if seen > 0)


def _faults(history: FaultHistory, usual: float) -> list[str]:
    reasons = []
    if history.outs:
        causes = ", ".join(cause for cause, _ in history.outs.most_common(3)) + " and more" * (len(history.outs) > 3)
        reasons.append(f"taken out {_times(history.outs.total())} ({causes}) where its peers average {usual:.1f}")
    if xids := sorted(history.xids, key=lambda xid: (len(xid), xid)):
        listed = ", ".join(xids[:10]) + " and more" * (len(xids) > 10)
        reasons.append(f"{len(xids)} different Xids ({listed})" if xids[1:] else f"Xid {listed}")
    if history.repairs:
        reasons.append(f"reset or rebooted {_times(history.repairs)}")
    return reasons


def _jobs(plain: Comparison) -> str:
    here, elsewhere = plain.failed / plain.jobs, plain.expected / plain.jobs
    seen = f"{plain.failed:.0f} of {plain.jobs:.0f} jobs failed ({here:.0%})"
    return f"{seen}, against {elsewhere:.0%} of the same users' jobs elsewhere"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
