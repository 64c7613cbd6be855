"""The fleet's measurements: each node's latest, each group's norm, and each group's spread."""

import asyncio
import time
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Generic, TypeVar

from nodevet.hub.packing import MEASUREMENTS, PackedMeasurements, pack
from nodevet.hub.spreads import Spread, find_norms, find_spreads
from nodevet.hub.storage import Changes, HubStore, Transaction
from nodevet.model import ComparedMeasurement, Norm
from nodevet.runtime.threads import in_thread

BRIEF = 0.005  # seconds of CPU; what takes no longer is worked out again after each change
# What takes longer is kept for this many times as long as it took. Agents ask for norms all the time, but none hurries.
NORMS_REST, SPREADS_REST = 100, 20
AGED_AT_ONCE = 200  # nodes in one transaction
T = TypeVar("T")


class FleetMeasurements:
    """Answers questions about the measurements. On a large fleet, norms and spreads may be some seconds old."""

    def __init__(self, store: HubStore) -> None:
        self.version = 0  # rises whenever a node's measurements change, at this hub or another
        self._store = store
        self._norms = _Cached(self, store, find_norms, NORMS_REST)
        self._spreads = _Cached(self, store, find_spreads, SPREADS_REST)
        store.listeners.append(self._count_change)

    @property
    def spreads_version(self) -> int:
        """The `version` from which `spreads` last worked. While it is behind, asking again later gives news."""
        return self._spreads.version

    def of_node(self, name: str) -> list[ComparedMeasurement]:
        """One node's latest measurements, as its agent judged them."""
        packed = self._store.view[MEASUREMENTS].get(name)
        return list(packed.unpack(name)) if packed else []

    async def norms(self, as_of: datetime | None = None) -> Mapping[str, Norm]:
        """The norms, by `outliers.group_of`. They include all that was stored before `as_of`."""
        return await self._norms.get(as_of)

    async def spreads(self) -> tuple[Spread, ...]:
        """Each group's spread: first those with outliers, then with suspects, then with the most nodes."""
        return await self._spreads.get(None)

    def _count_change(self, changes: Changes) -> None:
        self.version += MEASUREMENTS in changes


class _Cached(Generic[T]):
    """A function of all nodes' measurements. It runs in a thread, and for only a small share of the time."""

    def __init__(
        self,
        fleet: FleetMeasurements,
        store: HubStore,
        function: Callable[[Mapping[str, PackedMeasurements]], T],
        rest: float,
    ) -> None:
        self.version = -1
        self._fleet = fleet
        self._store = store
        self._function = function
        self._rest = rest
        self._result = function({})
        self._as_of = store.now()
        self._kept_until = 0.0
        self._refreshing: asyncio.Task[None] | None = None

    async def get(self, as_of: datetime | None) -> T:
        if self._refreshing and (self.version < 0 or self._lacks(as_of)):
            await asyncio.shield(self._refreshing)  # it may have begun too early
        if self.version != self._fleet.version and (time.monotonic() >= self._kept_until or self._lacks(as_of)):
            self._refreshing = self._refreshing or asyncio.create_task(self._refresh())
            await asyncio.shield(self._refreshing)
        return self._result

    def _lacks(self, as_of: datetime | None) -> bool:
        return as_of is not None and self._as_of < as_of

    async def _refresh(self) -> None:
        version, now, nodes = self._fleet.version, self._store.now(), dict(self._store.view[MEASUREMENTS])
        try:
            self._result, took = await in_thread(partial(self._timed, nodes))
        finally:
            self._refreshing = None
        self.version = version
        self._as_of = now
        self._kept_until = time.monotonic() + (self._rest * took if took > BRIEF else 0)

    def _timed(self, nodes: Mapping[str, PackedMeasurements]) -> tuple[T, float]:
        began = time.thread_time()
        return self._function(nodes), time.thread_time() - began


def drop_old(tx: Transaction, keep_for: float) -> int:
    """Removes the measurements that are too old from some of the nodes. Returns from how many."""
    since = tx.now - timedelta(seconds=keep_for)
    limit = since.timestamp()
    aged = [name for name, packed in tx[MEASUREMENTS].copy().items() if packed.oldest < limit][:AGED_AT_ONCE]
    for name in aged:
        tx[MEASUREMENTS][name] = pack(tx[MEASUREMENTS][name].unpack(name), since)
    return len(aged)
