"""Numbers about subjects, and how each compares with others."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Better(StrEnum):
    HIGHER = "higher"
    LOWER = "lower"


class Measurement(Struct, frozen=True):
    """A number about a subject, as a check gives it."""

    name: str
    value: float
    unit: str = ""
    better: Better | None = None  # without it, the number is stored and shown, but never compared
    setup: str = ""  # what must also be the same for two to compare, such as sizes, the library or the power limit
    tolerance: float | None = None  # the share by which it may be worse, for a number that is noisy by nature


class Comparison(StrEnum):
    """What became of comparing a measurement."""

    OK = "ok"
    SUSPECT = "suspect"  # worse than expected once; a second run decides
    OUTLIER = "outlier"
    NOT_COMPARED = "not compared"


class Basis(StrEnum):
    """What a measurement was compared with."""

    SIBLINGS = "siblings"
    BEST_SIBLINGS = "best siblings"  # which are no majority, so an outlier only warns
    PEERS = "peers"
    PAST = "past"
    PAST_ONLY = "past only"  # its peers are no better now, so an outlier only warns


class ComparedMeasurement(Measurement, frozen=True, kw_only=True):
    """A measurement with its place in the fleet, and with what was expected of it."""

    node: str
    check: str
    subject: str
    time: datetime
    model: str = ""  # the device's product, or else the node's hardware
    uuid: str = ""
    comparison: Comparison = Comparison.NOT_COMPARED
    expected: float | None = None
    against: Basis | None = None


class Norm(Struct, frozen=True):
    """What is usual in a group of measurements."""

    median: float
    deviation: float  # the median absolute deviation, scaled to stand for a standard deviation
    count: int
