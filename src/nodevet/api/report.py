"""The report on a period, as the hub gives it in JSON, and as CSV. docs/fleet/report.md defines each figure."""

import csv
import io
from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from nodevet.api.fleet import OperatorNote
from nodevet.model import format_utc, one_line

CSV_COLUMNS = (
    *("since", "until", "section", "name", "kind", "count", "node_hours", "gpu_hours", "stranded_gpu_hours"),
    *("availability", "median_seconds", "p90_seconds", "open", "cause", "notes"),
)
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets take the full-width signs too


class Hours(Struct, frozen=True, kw_only=True):
    node_hours: float = 0.0
    gpu_hours: float = 0.0
    stranded_gpu_hours: float = 0.0  # of sound GPUs, in nodes that are out for another GPU's sake


class RepairTimes(Struct, frozen=True, kw_only=True):
    count: int = 0
    median_seconds: float | None = None
    p90_seconds: float | None = None
    open: int = 0  # at the end of the period
    longest_open_seconds: float | None = None


class CauseCost(Hours, frozen=True, kw_only=True):
    cause: str
    kind: str  # fault, silent, starting, repair, maintenance or test
    planned: bool
    nodes: int
    repairs: RepairTimes


class NodeCost(Hours, frozen=True, kw_only=True):
    """What one node lost, without planned work."""

    node: str
    outages: int
    availability: float
    cause: str  # the one that cost most
    notes: tuple[OperatorNote, ...] = ()


class JobsSaved(Struct, frozen=True, kw_only=True):
    turned_away: int = 0
    requeued: int = 0
    evicted: int = 0
    handed_back: int = 0
    saved: int = 0  # the sum of those
    failed: int = 0  # with a node at fault, and not saved


class FleetReport(Struct, frozen=True, kw_only=True):
    schema: int = 1
    since: datetime
    until: datetime
    nodes: int
    capacity: Hours
    lost: Hours
    planned: Hours
    unplanned: Hours
    availability: float | None  # from 0 to 1; None if there was no node
    availability_without_planned: float | None
    gpu_availability: float | None
    causes: tuple[CauseCost, ...]
    repairs: RepairTimes
    jobs: JobsSaved
    worst_nodes: tuple[NodeCost, ...]
    caveats: tuple[str, ...] = ()  # what the history lacks


def to_csv(report: FleetReport) -> str:
    """The report as one table. `section` says what each row is about."""
    rows: list[dict[str, object]] = [
        {"section": "total", "name": "capacity", "count": report.nodes, **asdict(report.capacity)},
        {"section": "total", "name": "lost", "availability": report.availability, **asdict(report.lost)},
        {"section": "total", "name": "planned", **asdict(report.planned)},
        {"section": "total", "name": "unplanned", **asdict(report.unplanned)},
    ]
    rows[-1]["availability"] = report.availability_without_planned
    for cause in report.causes:
        figures = asdict(cause.repairs) | asdict(cause)
        rows.append(figures | {"section": "cause", "name": cause.cause, "count": cause.nodes})
    rows.append({"section": "repairs", "name": "all", **asdict(report.repairs)})
    rows += ({"section": "jobs", "name": name, "count": count} for name, count in asdict(report.jobs).items())
    for node in report.worst_nodes:
        notes = "; ".join(note.text for note in node.notes)
        rows.append(asdict(node) | {"section": "node", "name": node.node, "count": node.outages, "notes": notes})
    rows += ({"section": "caveat", "notes": caveat} for caveat in report.caveats)

    text, period = io.StringIO(), {"since": format_utc(report.since), "until": format_utc(report.until)}
    # With all text in quotes, a spreadsheet that splits at semicolons can't find a formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    writer.writerows([_cell((row | period).get(column)) for column in CSV_COLUMNS] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value, 2000)
    return f"'{text}" if text.startswith(_FORMULA) else text


def format_hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"


def format_share(share: float | None) -> str:
    """A percentage, which is 100 only if nothing was lost."""
    return "-" if share is None else "100%" if share >= 1 else f"{min(share * 100, 99.999):.3f}%"


def format_span(seconds: float | None) -> str:
    """A length of time in its two largest units, such as `2h05m`."""
    if seconds is None:
        return "-"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minute:02}m" if hours else f"{minute}m{second:02}s" if minute else f"{second}s"
