"""One node's measurements by subject, as its page lists them."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from nodevet.hub.page.fleet_spreads import RankedSpreads, group_id
from nodevet.model import ComparedMeasurement, Comparison
from nodevet.policy import outliers

MAX_ROWS = 400
_WORST_FIRST = Comparison.OUTLIER, Comparison.SUSPECT, Comparison.OK, Comparison.NOT_COMPARED


class SubjectMeasurements(Struct, frozen=True):
    subject: str
    tally: dict[Comparison, int]  # of all its measurements, the worst first
    rows: list[ComparedMeasurement]  # those that are shown


def list_by_subject(measurements: Sequence[ComparedMeasurement], fleet: RankedSpreads) -> list[SubjectMeasurements]:
    """At most `MAX_ROWS` measurements. Outliers and suspects come first, so they are the last to be left out."""
    judged = sorted((_with_peers(each, fleet) for each in measurements), key=_order)
    counts = Counter((each.subject, each.comparison) for each in judged)
    rows: dict[str, list[ComparedMeasurement]] = {}
    for each in judged[:MAX_ROWS]:
        rows.setdefault(each.subject, []).append(each)
    return [
        SubjectMeasurements(subject, {word: n for word in _WORST_FIRST if (n := counts[subject, word])}, own)
        for subject, own in rows.items()
    ]


def _order(measurement: ComparedMeasurement) -> tuple[object, ...]:
    m = measurement
    # So that `cpu:10` follows `cpu:9`. A PCI address is hexadecimal, and sorts rightly as it is.
    subject = m.subject if m.subject.count(":") > 1 else re.sub(r"\d+", lambda digits: digits[0].zfill(6), m.subject)
    return m.comparison is not Comparison.OUTLIER, m.comparison is not Comparison.SUSPECT, subject, m.check, m.name


def _with_peers(measurement: ComparedMeasurement, fleet: RankedSpreads) -> ComparedMeasurement:
    """Adds what the peers show today, as the spreads do. The first nodes to be tested had no peers yet."""
    group = outliers.group_of(measurement)
    spread = fleet.by_id.get(group_id(group))
    if outliers.is_bad(measurement) or not (spread and spread.norm):
        return measurement
    (today,) = outliers.compare([measurement], {group: spread.norm})
    return today if outliers.is_bad(today) or measurement.comparison is Comparison.NOT_COMPARED else measurement
