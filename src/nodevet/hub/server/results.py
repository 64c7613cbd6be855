"""Reads a node's measurements and the report of its tests. A node speaks only for itself, and within limits."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from msgspec.structs import asdict, replace

from nodevet.api.fleet import MAX_MEASUREMENTS
from nodevet.api.protobuf import from_message
from nodevet.api.v1 import agent_pb2
from nodevet.hub.packing import is_acceptable
from nodevet.hub.server.messages import MAX_PARTS, UNREADABLE
from nodevet.model import (
    DEEP,
    ActiveTestProgress,
    ActiveTestReport,
    Basis,
    Better,
    ComparedMeasurement,
    Comparison,
    Outcome,
    Subject,
    Tested,
    Untested,
    one_line,
)

MAX_NOTES = 20
_BETTER = {each.value: each for each in Better}
_COMPARISONS = {each.value: each for each in Comparison}
_BASES = {each.value: each for each in Basis}
T = TypeVar("T", bound=Tested)


def read_measurements(
    sent: Sequence[agent_pb2.ComparedMeasurement], node: str, skew: timedelta, now: datetime
) -> Iterator[ComparedMeasurement]:
    """Yields them by the hub's clock. It reads the fields itself, since `from_message` takes far longer."""
    shift, latest = skew.total_seconds(), int(now.timestamp())
    for m in sent[:MAX_MEASUREMENTS]:
        yield ComparedMeasurement(
            name=m.name,
            value=m.value,
            unit=m.unit,
            better=_BETTER.get(m.better),
            setup=m.setup,
            tolerance=m.tolerance if m.HasField("tolerance") else None,
            node=node,
            check=m.check,
            subject=m.subject,
            time=datetime.fromtimestamp(min(max(0, m.time.seconds + shift), latest), UTC),
            model=m.model,
            uuid=m.uuid,
            comparison=_COMPARISONS.get(m.comparison, Comparison.NOT_COMPARED),
            expected=m.expected if m.HasField("expected") else None,
            against=_BASES.get(m.against),
        )


def read_progress(sent: agent_pb2.ActiveTestProgress) -> ActiveTestProgress:
    done, step, planned = (
        min(max(0.0, n), 1e7) if math.isfinite(n) else 0.0 for n in (sent.done, sent.step, sent.planned)
    )
    return ActiveTestProgress(doing=one_line(sent.doing, 200), done=done, step=step, planned=planned)


def read_test_report(sent: agent_pb2.ActiveTestReport, node: str, skew: timedelta, now: datetime) -> ActiveTestReport:
    """The report, all about `node`. What had to be left out of it is listed as untested, so that it is no pass."""
    measurements = tuple(filter(is_acceptable, read_measurements(sent.measurements, node, skew, now)))
    outliers = tuple(filter(is_acceptable, read_measurements(sent.outliers, node, skew, now)))
    rest = ActiveTestReport()
    with contextlib.suppress(*UNREADABLE):
        parts = sent.problems[:MAX_PARTS], sent.passed[:MAX_PARTS], sent.untested[:MAX_PARTS]
        message = agent_pb2.ActiveTestReport(problems=parts[0], passed=parts[1], untested=parts[2])
        rest = from_message(message, ActiveTestReport)
    kept = sum(map(len, (measurements, outliers, rest.problems, rest.passed, rest.untested)))
    lost = len(sent.measurements) + len(sent.outliers) + len(sent.problems) + len(sent.passed) + len(sent.untested)
    lost -= kept
    reason = f"the hub could not take {lost} parts of the node's report; run `nodevet test` on the node"
    gap = Untested(node=node, check=DEEP, subject=Subject.NODE, outcome=Outcome.UNKNOWN, reason=reason)
    return ActiveTestReport(
        nodes=(node,),
        outliers=outliers,
        problems=tuple(_about(node, each) for each in rest.problems),
        measurements=measurements,
        passed=tuple(_about(node, each) for each in rest.passed),
        untested=(*(_about(node, each) for each in rest.untested), *[gap] * bool(lost)),
        notes=tuple(f"{node}: {one_line(note)}" for note in sent.notes[:MAX_NOTES]),
    )


def _about(node: str, part: T) -> T:
    texts = {key: one_line(value) for key, value in asdict(part).items() if type(value) is str}
    return replace(part, **texts | {"node": node})
