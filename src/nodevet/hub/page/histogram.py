"""One group's spread, ready to be drawn. Places are in percent of the drawing's width."""

from collections.abc import Sequence
from dataclasses import dataclass

from nodevet.hub.spreads import BINS, NamedValue, Spread

HEIGHT = 44  # pixels, of the tallest bar
LOWEST = 2  # pixels, so that one value among thousands can be seen
MARK_EVERY = 4  # percent; values that are nearer to each other share a mark


@dataclass(frozen=True)
class HistogramBar:
    left: float
    width: float
    height: int
    count: int
    low: float
    high: float


@dataclass(frozen=True)
class HistogramMark:
    place: float
    values: list[NamedValue]  # the worst first


@dataclass(frozen=True)
class Histogram:
    bars: list[HistogramBar]  # only those that have values
    median: float | None
    outliers: list[HistogramMark]
    suspects: list[HistogramMark]


def draw(spread: Spread) -> Histogram:
    counts, width = spread.histogram, 100 / BINS
    step, tallest = (spread.most - spread.least) / len(counts), max(counts)
    left = (100 - width * len(counts)) / 2  # if all values are equal, their one bar stands in the middle
    bars = [
        HistogramBar(
            left=left + n * width,
            width=width,
            height=max(LOWEST, round(HEIGHT * count / tallest)),
            count=count,
            low=spread.least + n * step,
            high=spread.least + (n + 1) * step,
        )
        for n, count in enumerate(counts)
        if count
    ]
    median = _place(spread, spread.norm.median) if spread.norm else None
    return Histogram(bars, median, _marks(spread, spread.outliers), _marks(spread, spread.suspects))


def _place(spread: Spread, value: float) -> float:
    width = spread.most - spread.least
    return round((value - spread.least) / width * 100, 1) if width else 50.0


def _marks(spread: Spread, named: Sequence[NamedValue]) -> list[HistogramMark]:
    marks: list[HistogramMark] = []
    for each in named:
        place = _place(spread, each.value)
        if not marks or abs(place - marks[-1].place) >= MARK_EVERY:
            marks.append(HistogramMark(place, []))
        marks[-1].values.append(each)
    return marks
