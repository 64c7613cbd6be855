"""What a check remembers between runs: the hardware that it has seen, and how counters grew."""

from collections.abc import Container
from functools import cached_property
from typing import Any

from msgspec import Struct


class Notes(Struct, dict=True, omit_defaults=True):
    seen: dict[str, str] = {}
    """Subjects that were once there and well, each with whatever the check cares to recall about it."""
    rises: dict[str, dict[str, list[tuple[float, int]]]] = {}
    """By subject and counter: when it rose, and by how much."""
    totals: dict[str, int] = {}
    """The latest reading in this boot of each counter that `increase` follows."""
    data: dict[str, Any] = {}
    """Anything else, as JSON. Each change costs a write to disk."""

    def missing(self, present: Container[str]) -> list[str]:
        return [subject for subject in self.seen if subject not in present]

    def increase(self, subject: str, counter: str, value: int) -> int:
        """How much a counter of grave errors rose since it was last read, even across a restart or maintenance."""
        before = self.totals.get(name := f"{counter} {subject}", value)
        self.totals[name] = value
        return max(0, value - before)

    def growth(self, subject: str, counter: str, value: int, now: float, window: float, *, grave: bool = False) -> int:
        """How much a counter rose within the window. Its first reading, and a reset, count for nothing.

        Nor does what it did during maintenance or while the agent was down, unless it is `grave`.
        """
        if grave:
            then, before = now, value - self.increase(subject, counter, value)
        else:
            then, before = self._readings.get((subject, counter), (now, value))
            self._readings[subject, counter] = now, value
        counters = self.rises.pop(subject, {})
        rises = [(at, rise) for at, rise in counters.pop(counter, []) if at > now - window]
        if value > before:
            rise = value - before
            if now - then > window:  # only a share of it fell within the window
                rise = max(1, round(rise * window / (now - then)))
            if rises and now - rises[-1][0] < window / 60:  # keeps the list short
                rises[-1] = rises[-1][0], rises[-1][1] + rise
            else:
                rises.append((now, rise))
        if rises:
            counters[counter] = rises
        if counters:
            self.rises[subject] = counters
        return sum(rise for _, rise in rises)

    def forget(self, subject: str) -> None:
        self.seen.pop(subject, None)
        self.rises.pop(subject, None)

    def rebooted(self) -> None:
        self.rises.clear()
        self.totals.clear()
        self.reset_counters()

    def reset_counters(self) -> None:
        """Forgets the last readings, so that what the counters do until the next ones doesn't count."""
        self._readings.clear()

    @cached_property
    def _readings(self) -> dict[tuple[str, str], tuple[float, int]]:
        return {}
