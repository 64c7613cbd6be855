"""Reads an agent's messages. A part that can't be read must not hide the node's state, or its later events."""

import contextlib
from datetime import UTC, datetime, timedelta

import msgspec
from google.protobuf import json_format

from nodevet.api.fleet import Disruption, stand_in
from nodevet.api.v1 import agent_pb2
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.api.wire import from_message
from nodevet.errors import BadInput
from nodevet.hub import nodes
from nodevet.hub.records import Standing
from nodevet.model import Event, State, Verdict, one_line

MAX_EVENTS, MAX_PARTS = 100, 5000  # in one message; of each kind in one verdict
_UNREADABLE = msgspec.ValidationError, json_format.Error, ValueError, OverflowError


def agent(hello: pb.Hello, peer: str) -> str:
    """Where an agent runs, for people."""
    parts = hello.host and f"host {one_line(hello.host, 64)}", peer, hello.boot_id and f"boot {hello.boot_id[:8]}"
    return one_line(", ".join(filter(None, parts)))


def standing(message: pb.Standing, hello: pb.Hello, skew: timedelta, now: datetime) -> Standing:
    said = message.verdict
    for parts in (said.checks, said.faults, said.gpus, said.waiting_for, said.silences):
        del parts[MAX_PARTS:]
    try:
        verdict = from_message(said, Verdict)
    except _UNREADABLE as error:
        state = State(said.state) if said.state in tuple(State) else State.UNHEALTHY
        reason = f"{one_line(said.reason)} (the hub can't read the rest, and may be older than the agent: {error})"
        verdict = Verdict(node="", state=state, reason=one_line(reason, 1000))
    return Standing(
        verdict=nodes.corrected(verdict, hello.node.lower(), skew, now),
        labels=dict(list(message.labels.items())[:MAX_PARTS]),
        version=one_line(hello.version, 64),
        boot_id=one_line(hello.boot_id, 64),
    )


def events(message: pb.NodeMessage, now: datetime) -> list[Event]:
    if len(message.events) > MAX_EVENTS:
        raise BadInput(f"a message may have at most {MAX_EVENTS} events")
    return [_event(each, now) for each in message.events]


def action(message: pb.NodeMessage) -> Disruption | None:
    try:
        return Disruption(message.permit_for) if message.permit_for else None
    except ValueError as error:
        raise BadInput(one_line(f"the hub can't read this, and may be older than the agent: {error}")) from None


def _event(message: agent_pb2.Event, now: datetime) -> Event:
    try:
        return from_message(message, Event)
    except _UNREADABLE as error:
        time = now
        with contextlib.suppress(ValueError, OverflowError):
            time = message.time.ToDatetime(UTC)
        return stand_in(message.id, time, one_line(f"the hub can't read it ({error}): {message.message}"))
