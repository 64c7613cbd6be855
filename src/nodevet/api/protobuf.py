"""Converts between our types and the protobuf messages whose fields have the same names."""

import functools
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from nodevet.api.wire import from_fields
from nodevet.errors import BadInput

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def to_message(value: Any, kind: type[M]) -> M:
    return json_format.ParseDict(msgspec.json.decode(msgspec.json.encode(value)), kind())


def from_message(message: Message, kind: type[T]) -> T:
    return from_fields(_fields_of(message), kind)


def _fields_of(message: Any) -> Any:
    """What `MessageToDict` gives, with the fields that have no presence, in about a third of its time."""
    if isinstance(message, Timestamp):
        return message.ToJsonString()
    fields = _defaults(message.__class__).copy()
    for field, value in message.ListFields():
        if isinstance(default := fields.get(name := field.name), dict):
            value = {key: _fields_of(each) if isinstance(each, Message) else each for key, each in value.items()}
        elif isinstance(default, list):
            value = list(map(_fields_of, value) if field.message_type else value)
        elif field.message_type:
            value = _fields_of(value)
        fields[name] = value
    return fields


@functools.cache
def _defaults(kind: type[Message]) -> dict[str, Any]:
    return json_format.MessageToDict(
        kind(), preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def time_of(stamp: Timestamp) -> datetime:
    try:
        return stamp.ToDatetime(UTC)
    except (ValueError, OverflowError):
        raise BadInput("a time is out of range") from None
