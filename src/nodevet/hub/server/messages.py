"""Reads an agent's messages. A part that can't be read must not hide the node's state, or its later events."""

import contextlib
import itertools
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import msgspec
from google.protobuf import json_format
from msgspec.structs import replace

from nodevet.api.fleet import skipped_event
from nodevet.api.protobuf import from_message
from nodevet.api.v1 import agent_pb2
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput
from nodevet.hub import nodes
from nodevet.hub.records import NodeReport
from nodevet.hub.sharing import share_pairs
from nodevet.model import Event, Remedy, Severity, State, Verdict, one_line

MAX_EVENTS, MAX_PARTS = 100, 5000  # in one message; of each kind in one verdict
UNREADABLE = msgspec.ValidationError, json_format.Error, ValueError, OverflowError


def describe_agent(hello: pb.Hello, peer: str) -> str:
    """Says where an agent runs, for people."""
    parts = hello.host and f"host {one_line(hello.host, 64)}", peer, hello.boot_id and f"boot {hello.boot_id[:8]}"
    return one_line(", ".join(filter(None, parts)))


def read_report(message: pb.Standing, hello: pb.Hello, skew: timedelta, now: datetime) -> NodeReport:
    sent = message.verdict
    for parts in (sent.checks, sent.faults, sent.gpus, sent.waiting_for, sent.silences, sent.holds):
        del parts[MAX_PARTS:]
    for fault in sent.faults:
        if not fault.HasField("evicts"):  # an agent of 0.1.0 evicts for every fault of the node's own
            fault.evicts = fault.severity != Severity.WARNING and not fault.shared
    try:
        verdict = from_message(sent, Verdict)
    except UNREADABLE as error:
        reason = one_line(f"{one_line(sent.reason)} (the hub can't read the rest: {error})", 1000)
        verdict = from_message(agent_pb2.Verdict(state=sent.state, remedy=Remedy.NONE, reason=reason), Verdict)
    if verdict.state != sent.state and any(fault.stops_work for fault in verdict.faults):
        verdict = replace(verdict, state=State.UNHEALTHY)  # the faults of a pending node would not be notified
    return NodeReport(
        verdict=nodes.normalize_verdict(verdict, hello.node.lower(), skew, now),
        labels=_read_pairs(message.labels),
        facts=_read_pairs(message.facts),
        version=one_line(hello.version, 64),
        boot_id=one_line(hello.boot_id, 64),
    )


def _read_pairs(sent: Mapping[str, str]) -> dict[str, str]:
    return share_pairs([(key, sent[key]) for key in itertools.islice(sent, MAX_PARTS)])


def read_events(message: pb.NodeMessage, now: datetime) -> list[Event]:
    if len(message.events) > MAX_EVENTS:
        raise BadInput(f"a message may have at most {MAX_EVENTS} events")
    return [_read_event(each, now) for each in message.events]


def _read_event(message: agent_pb2.Event, now: datetime) -> Event:
    try:
        return from_message(message, Event)
    except UNREADABLE as error:
        time = now
        with contextlib.suppress(ValueError, OverflowError):
            time = message.time.ToDatetime(UTC)
        return skipped_event(message.id, time, one_line(f"the hub can't read it ({error}): {message.message}"))
