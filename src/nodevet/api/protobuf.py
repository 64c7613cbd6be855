"""Converts between our types and the protobuf messages whose fields have the same names."""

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
    fields = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return from_fields(fields, kind)


def time_of(stamp: Timestamp) -> datetime:
    try:
        return stamp.ToDatetime(UTC)
    except (ValueError, OverflowError):
        raise BadInput("a time is out of range") from None
