"""The share of the nodes that were usable, over time, ready to be drawn."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa

from nodevet.hub.storage import tables

SPANS = {"24 hours": 900, "7 days": 6300, "28 days": 25200}  # seconds in each step
STEPS = 96
FLOORS = (98, 96, 90, 80, 60, 0)  # where the axis may begin, in percent


@dataclass(frozen=True)
class ChartStep:
    place: int
    time: datetime
    percent: float


@dataclass(frozen=True)
class Chart:
    span: str
    steps: list[ChartStep]  # none where no hub ran
    mean: float
    lowest: float
    floor: int

    @property
    def runs(self) -> list[list[tuple[int, float]]]:
        """The corners of each unbroken line, in a box that is `STEPS` wide and 100 high."""
        unbroken = itertools.groupby(enumerate(self.steps), lambda pair: pair[1].place - pair[0])
        return [
            [
                (x, round((100 - step.percent) * 100 / (100 - self.floor), 1))
                for _, step in run
                for x in (step.place, step.place + 1)
            ]
            for _, run in unbroken
        ]


def charts(connection: sa.Connection, now: datetime) -> list[Chart]:
    table, samples = tables.samples, []
    query = table.select().where(table.c.time > now.timestamp() - max(SPANS.values()) * STEPS).order_by(table.c.time)
    for row in connection.execute(query):
        counts = msgspec.json.decode(row.counts, type=dict[str, int])
        if size := sum(counts.values()):
            samples.append((row.time, 100 * (counts.get("healthy", 0) + counts.get("degraded", 0)) / size))
    return [_chart(span, seconds, samples, now.timestamp()) for span, seconds in SPANS.items()]


def _chart(span: str, seconds: int, samples: Sequence[tuple[float, float]], now: float) -> Chart:
    first = int(now // seconds) + 1 - STEPS
    places: dict[int, list[float]] = {}
    for time, percent in samples:
        if 0 <= (place := int(time // seconds) - first) < STEPS:
            places.setdefault(place, []).append(percent)
    steps = [
        ChartStep(place, datetime.fromtimestamp((first + place) * seconds, UTC), sum(found) / len(found))
        for place, found in places.items()
    ]
    every = [percent for found in places.values() for percent in found] or [0.0]
    floor = next(floor for floor in FLOORS if all(floor <= step.percent for step in steps))
    return Chart(span, steps, sum(every) / len(every), min(every), floor)
