"""Keeps each check's latest measurements and their accepted past, in a table of their own."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection, Sequence
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nodevet.agent.store import Store, in_store_thread
from nodevet.model import Better, ComparedMeasurement, Comparison
from nodevet.policy import outliers

MAX_MEASUREMENTS = 1024  # of one run of a check
MAX_STORED = 4096  # of all checks; the same again for their past
BASELINE_RUNS = 3  # after which the past is frozen, as a rolling one would follow a slow decay
SAVE_EVERY = 600.0  # seconds, for numbers that change in every round
STALL = 2.0  # seconds that a check waits for a slow disk


class Baseline(Struct, frozen=True, omit_defaults=True):
    """The first values of a measurement that nothing was found wrong with."""

    values: tuple[float, ...]
    better: Better
    accepted: bool = False  # an operator has said that it is meant to differ from its siblings and peers

    @property
    def value(self) -> float:
        """The middle one, or of two the worse."""
        return sorted(self.values, reverse=self.better is Better.LOWER)[(len(self.values) - 1) // 2]


class CheckMeasurements(Struct):
    latest: list[ComparedMeasurement] = []
    past: dict[str, Baseline] = {}  # by `identity_of`; the one that was used last comes last


class Measurements:
    """The node's measurements. With no store, they last only as long as this object."""

    def __init__(self, store: Store | None = None) -> None:
        self.version = 0  # rises whenever they are worth storing and sending again
        self._store = store
        self._by_check: dict[str, CheckMeasurements] = {}  # the one that ran last comes last
        self._shown: Collection[str] | None = None
        self._saved_at = -math.inf
        self._unsaved = False
        self._writing: asyncio.Future[bool] | None = None
        for check, data in (store.load_measurements() if store else {}).items():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                self._by_check[check] = msgspec.json.decode(data, type=CheckMeasurements)

    def latest(self) -> list[ComparedMeasurement]:
        shown = (own for check, own in self._by_check.items() if self._shown is None or check in self._shown)
        return [each for own in shown for each in own.latest]

    def of_check(self, check: str) -> CheckMeasurements:
        return self._by_check.get(check) or CheckMeasurements()

    def show_only(self, checks: Collection[str]) -> None:
        """Hides the measurements of checks that are not configured. Their past stays, in case they come back."""
        if self._shown is not None and any((name in checks) != (name in self._shown) for name in self._by_check):
            self.version += 1
        self._shown = set(checks)

    async def put(
        self, check: str, latest: Sequence[ComparedMeasurement], well: Collection[str], *, at_once: bool
    ) -> None:
        """Takes a check's new measurements. Those of the subjects that are `well` may become their past."""
        own = self._by_check[check] = self._by_check.pop(check, CheckMeasurements())
        at_once |= _comparisons(own.latest) != _comparisons(latest)
        own.latest = list(latest)
        for each in latest:
            baseline = own.past.pop(identity := outliers.identity_of(each), None)
            if each.better and each.subject in well and not outliers.is_bad(each):
                baseline = baseline or Baseline((), each.better)
                baseline = replace(baseline, values=(*baseline.values, each.value)[:BASELINE_RUNS])
            if baseline:
                own.past[identity] = baseline
        self._keep_within_limit()
        self._unsaved = True
        if at_once or time.monotonic() - self._saved_at > SAVE_EVERY:
            await self.save()

    def clear(self, check: str, subject: str, *, accept: bool) -> None:
        """Follows an operator's `clear` of an outlier, which then takes two runs again. `accept` makes it the norm."""
        own = self.of_check(check)
        for at, each in enumerate(own.latest):
            if each.subject == subject and each.comparison is Comparison.OUTLIER and each.better:
                own.latest[at] = replace(each, comparison=Comparison.NOT_COMPARED, expected=None, against=None)
                self._unsaved = True
                if accept:
                    own.past[outliers.identity_of(each)] = Baseline((each.value,), each.better, accepted=True)

    async def save(self) -> None:
        if not self._unsaved:
            return
        self.version += 1
        self._saved_at = time.monotonic()
        if self._writing and not self._writing.done():
            await asyncio.wait([self._writing], timeout=STALL)
        if self._store and (not self._writing or self._writing.done()):
            rows = {check: msgspec.json.encode(own) for check, own in self._by_check.items()}
            self._unsaved = False
            self._writing = asyncio.wrap_future(in_store_thread(partial(self._store.save_measurements, rows)))
            done, _ = await asyncio.wait([writing := self._writing], timeout=STALL)
            self._unsaved |= not (done and writing.result())

    def _keep_within_limit(self) -> None:
        """Forgets the latest values of the checks that ran longest ago, but no outlier: its fault is judged by them.

        The past can't be measured again, so only the check with the most loses any. It may make up new names.
        """
        extra_latest = sum(len(own.latest) for own in self._by_check.values()) - MAX_STORED
        extra_past = sum(len(own.past) for own in self._by_check.values()) - MAX_STORED
        for _ in range(extra_past):
            most = max((own.past for own in self._by_check.values()), key=len)
            del most[next(iter(most))]
        for check, own in list(self._by_check.items()):
            if extra_latest > 0:
                before, own.latest = len(own.latest), list(filter(outliers.is_bad, own.latest))
                extra_latest -= before - len(own.latest)
            if not (own.latest or own.past):
                del self._by_check[check]


def _comparisons(measurements: Sequence[ComparedMeasurement]) -> set[tuple[str, str, Comparison]]:
    return {(each.subject, each.name, each.comparison) for each in measurements}
