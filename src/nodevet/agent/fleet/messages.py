"""Makes the messages for the hub, cut to what any hub takes: 1 MiB, and 5,000 parts of a verdict."""

import logging
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet.api.fleet import MAX_GROUP_LENGTH, MAX_GROUPS, MAX_MEASUREMENTS, skipped_event
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.model import (
    AGENT,
    DEEP,
    ActiveTestProgress,
    ActiveTestReport,
    ClearsOn,
    ComparedMeasurement,
    Event,
    Fault,
    Outcome,
    Remedy,
    Scope,
    Severity,
    Subject,
    Untested,
    Verdict,
)
from nodevet.policy.outliers import is_bad

KIB = 1024
MAX_TEXT = 2000  # characters
MAX_LABELS, MAX_NAMES = 200, 200
_UNSENDABLE = json_format.Error, TypeError, ValueError, OverflowError
M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Struct)
log = logging.getLogger(__name__)


def encode_standing(verdict: Verdict, labels: Mapping[str, str], facts: Mapping[str, str]) -> pb.Standing:
    """Encodes the verdict and the labels. If they are too large, the state and the worst faults and checks stay."""
    bare = replace(verdict, faults=(), checks=(), gpus=(), silences=(), waiting_for=())
    message = to_message(_truncate(bare), agent_pb2.Verdict)
    faults = (replace(fault, evidence="") for fault in sorted(verdict.faults, key=_stopping_first))
    message.faults.extend(_encode_what_fits(faults, agent_pb2.Fault, 1000, 192 * KIB))
    if left_out := len(verdict.faults) - len(message.faults):
        message.faults.append(to_message(_more_faults(left_out, verdict.faults[-1].since), agent_pb2.Fault))
    checks = _encode_what_fits(verdict.checks, agent_pb2.CheckResult, 2000, 96 * KIB)
    if len(checks) < len(verdict.checks):
        worst_first = sorted(verdict.checks, key=lambda each: -list(Outcome).index(each.outcome))
        checks = _encode_what_fits(worst_first, agent_pb2.CheckResult, 2000, 96 * KIB)
    message.checks.extend(checks)
    message.gpus.extend(_encode_what_fits(verdict.gpus, agent_pb2.Gpu, 500, 64 * KIB))
    message.silences.extend(_encode_what_fits(verdict.silences, agent_pb2.ActiveSilence, 500, 32 * KIB))
    message.waiting_for.extend(_text(name, 128) for name in verdict.waiting_for[:MAX_NAMES])
    return pb.Standing(verdict=message, labels=_fit_pairs(labels), facts=_fit_pairs(facts))


def _stopping_first(fault: Fault) -> tuple[bool, bool]:
    return not fault.stops_work, bool(fault.cappable)  # the hub must see that a node is out for proven hardware


def _fit_pairs(pairs: Mapping[str, str]) -> dict[str, str]:
    return {_text(key, 128): _text(pairs[key], 128) for key in list(pairs)[:MAX_LABELS]}


def encode_events(waiting: Iterable[Event]) -> list[agent_pb2.Event]:
    """Encodes as many of the first events as fit in a message, and at least one."""
    batch: list[agent_pb2.Event] = []
    room = 128 * KIB
    for event in waiting:
        try:
            message = to_message(_truncate(event), agent_pb2.Event)
        except _UNSENDABLE as error:
            message = to_message(skipped_event(event.id, datetime.now(UTC), _text(str(error), 200)), agent_pb2.Event)
        batch.append(message)
        if (room := room - message.ByteSize()) < 0:
            break
    return batch


def encode_measurements(latest: Iterable[ComparedMeasurement]) -> pb.LatestMeasurements:
    return pb.LatestMeasurements(latest=_fit_measurements(latest, 512 * KIB))


def encode_groups(groups: Iterable[str]) -> list[str]:
    """The keys of as many groups as a hub keeps for one node, and as fit."""
    keys, room = [], 512 * KIB
    for group in sorted(groups)[:MAX_GROUPS]:
        key = _text(group, 2 * MAX_GROUP_LENGTH)
        if (room := room - len(key.encode())) >= 0:
            keys.append(key)
    return keys


def encode_progress(progress: ActiveTestProgress) -> agent_pb2.ActiveTestProgress:
    return to_message(_truncate(progress), agent_pb2.ActiveTestProgress)


def encode_report(report: ActiveTestReport) -> agent_pb2.ActiveTestReport:
    """Encodes the report of a node's tests. If it is too large, the worst stays, and the report is no pass."""
    problems = sorted(report.problems, key=lambda each: each.outcome is not Outcome.FAIL)
    untested = sorted(report.untested, key=lambda each: each.outcome is Outcome.SKIP)
    message = agent_pb2.ActiveTestReport(
        outliers=_fit_measurements(report.outliers, 96 * KIB),
        problems=_encode_what_fits(problems, agent_pb2.Problem, 1000, 128 * KIB),
        measurements=_fit_measurements(report.measurements, 512 * KIB),
        passed=_encode_what_fits(report.passed, agent_pb2.Tested, 2000, 128 * KIB),
        untested=_encode_what_fits(untested, agent_pb2.Untested, 1000, 96 * KIB),
        notes=[_text(note, 400) for note in report.notes[:10]],
    )
    lists = "outliers", "problems", "measurements", "passed", "untested"
    if left_out := sum(len(getattr(report, name)) - len(getattr(message, name)) for name in lists):
        reason = f"{left_out} parts of the node's report did not fit into a message; run `nodevet test` on the node"
        gap = Untested(node="", check=DEEP, subject=Subject.NODE, outcome=Outcome.UNKNOWN, reason=reason)
        message.untested.append(to_message(gap, agent_pb2.Untested))
    return message


def _fit_measurements(measurements: Iterable[ComparedMeasurement], room: int) -> list[agent_pb2.ComparedMeasurement]:
    """Those that fit: first the outliers and suspects, and last those that are never compared."""
    ordered = sorted(measurements, key=lambda each: (not is_bad(each), not each.better))
    return _encode_what_fits(ordered, agent_pb2.ComparedMeasurement, MAX_MEASUREMENTS, room)


def _encode_what_fits(parts: Iterable[Struct], kind: type[M], most: int, room: int) -> list[M]:
    kept: list[M] = []
    for part in parts:
        try:
            message = to_message(_truncate(part), kind)
        except _UNSENDABLE as error:
            log.debug("left a part out of a message for the hub: %s", error)
            continue
        if len(kept) == most or (room := room - message.ByteSize()) < 0:
            break
        kept.append(message)
    return kept


def _truncate(value: S) -> S:
    fields = asdict(value).items()
    texts = {key: _text(each) for key, each in fields if type(each) is str}
    return replace(value, **texts, **{key: _truncate(each) for key, each in fields if isinstance(each, Struct)})


def _text(text: str, limit: int = MAX_TEXT) -> str:
    return text[:limit].encode(errors="replace").decode()  # a file's name may hold what UTF-8 can't


def _more_faults(count: int, since: datetime) -> Fault:
    return Fault(
        check=AGENT,
        subject=Subject.NODE,
        code="more-faults",
        severity=Severity.WARNING,
        scope=Scope.NODE,
        remedy=Remedy.NONE,
        message=f"{count} more faults are not shown here; `nodevet status` on the node has them",
        since=since,
        clears_on=ClearsOn.PASSES,
    )
