"""A node's latest measurements as one compact record, and the limits on what the hub takes from a node."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from sys import intern
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr

from nodevet.api.fleet import MAX_GROUP_LENGTH, MAX_GROUPS, MAX_MEASUREMENTS, MAX_SUBJECT_LENGTH
from nodevet.hub.storage import RecordTable
from nodevet.model import Basis, Better, ComparedMeasurement, Comparison
from nodevet.policy.outliers import group_of

LARGEST = 1e100  # so that no sum or difference of values overflows
# The stored number of each is its place here. Another value, or another row, needs a table with a new name.
COMPARISONS = Comparison.NOT_COMPARED, Comparison.OK, Comparison.SUSPECT, Comparison.OUTLIER
BASES = None, Basis.SIBLINGS, Basis.BEST_SIBLINGS, Basis.PEERS, Basis.PAST, Basis.PAST_ONLY
# Value, expected, tolerance, time, subject, comparison, basis. NaN stands for a number that was not given.
ROW = struct.Struct("<ddfIHBB")
_VALUE = f"d{ROW.size - 8}x"


class GroupName(NamedTuple):
    """The parts of a key that `group_of` made."""

    check: str
    name: str
    unit: str
    better: str
    kind: str
    model: str
    setup: str

    @staticmethod
    def parse(group: str) -> "GroupName":
        return GroupName(*group.split("\t"))


class PackedMeasurements(Struct, frozen=True, kw_only=True):
    """One node's measurements, in 28 bytes each. The words that nodes have in common are held once."""

    groups: tuple[str, ...]
    sizes: tuple[int, ...]  # how many rows each group has
    rows: bytes  # in the order of the groups
    subjects: tuple[str, ...]
    uuids: str  # one line for each subject
    oldest: int  # the time of the oldest row

    def __post_init__(self) -> None:
        if len(self.groups) != len(self.sizes) or len(self.rows) != sum(self.sizes) * ROW.size:
            raise ValueError("its rows don't match its groups")
        force_setattr(self, "groups", tuple(map(intern, self.groups)))
        force_setattr(self, "subjects", tuple(map(intern, self.subjects)))

    def values(self) -> list[float]:
        return list(struct.unpack("<" + _VALUE * sum(self.sizes), self.rows))

    def unpack(self, node: str) -> Iterator[ComparedMeasurement]:
        rows, uuids = ROW.iter_unpack(self.rows), self.uuids.split("\n")
        for group, size in zip(map(GroupName.parse, self.groups), self.sizes, strict=True):
            for value, expected, tolerance, time, subject, comparison, basis in itertools.islice(rows, size):
                yield ComparedMeasurement(
                    name=group.name,
                    value=value,
                    unit=group.unit,
                    better=Better(group.better) if group.better else None,
                    setup=group.setup,
                    tolerance=None if math.isnan(tolerance) else round(tolerance, 6),
                    node=node,
                    check=group.check,
                    subject=self.subjects[subject],
                    time=datetime.fromtimestamp(time, UTC),
                    model=group.model,
                    uuid=uuids[subject],
                    comparison=COMPARISONS[comparison],
                    expected=None if math.isnan(expected) else expected,
                    against=BASES[basis],
                )


MEASUREMENTS = RecordTable("measurements", PackedMeasurements)  # by node


def is_acceptable(measurement: ComparedMeasurement) -> bool:
    """Whether its numbers are finite, and its words are short and fit for a terminal."""
    m = measurement
    words = f"{m.check}{m.name}{m.unit}{m.model}{m.setup}"
    return (
        abs(m.value) <= LARGEST
        and (m.expected is None or abs(m.expected) <= LARGEST)
        and (m.tolerance is None or 0 <= m.tolerance <= 1000)
        and 0 < len(words) <= MAX_GROUP_LENGTH
        and max(len(m.subject), len(m.uuid)) <= MAX_SUBJECT_LENGTH
        and f"{words}{m.subject}{m.uuid}".isprintable()
    )


def pack(measurements: Iterable[ComparedMeasurement], since: datetime) -> PackedMeasurements | None:
    """Packs those that are acceptable, within the limits, and not older than `since`. Returns None if none is."""
    groups: dict[str, dict[int, bytes]] = {}
    subjects: dict[tuple[str, str], int] = {}
    times = set()
    for m in itertools.islice(measurements, MAX_MEASUREMENTS):
        if m.time < since or not is_acceptable(m):
            continue
        if (group := group_of(m)) not in groups and len(groups) == MAX_GROUPS:
            continue
        subject = subjects.setdefault((m.subject, m.uuid), len(subjects))
        expected = math.nan if m.expected is None else m.expected
        tolerance = math.nan if m.tolerance is None else m.tolerance
        times.add(time := max(0, int(m.time.timestamp())))
        judged = COMPARISONS.index(m.comparison), BASES.index(m.against)
        groups.setdefault(group, {})[subject] = ROW.pack(m.value, expected, tolerance, time, subject, *judged)
    if not groups:
        return None
    return PackedMeasurements(
        groups=tuple(groups),
        sizes=tuple(map(len, groups.values())),
        rows=b"".join(row for rows in groups.values() for row in rows.values()),
        subjects=tuple(subject for subject, _ in subjects),
        uuids="\n".join(uuid for _, uuid in subjects),
        oldest=min(times),
    )
