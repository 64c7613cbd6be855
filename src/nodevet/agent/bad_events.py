"""Keeps an event that can't be stored, read or sent from blocking those after it."""

from datetime import UTC, datetime

import msgspec
from msgspec.structs import asdict, replace

from nodevet.model import Event, EventType, one_line

MAX_BYTES = 16384  # so that a page of events fits into one message to the hub
MAX_TEXT = 1000  # characters of each field, in an event that is too large
LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_ERRORS = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)


def make_sendable(event: Event) -> Event:
    """The event, with its text cleaned if need be, or a placeholder that says what was wrong with it."""
    try:
        try:
            return _decode(msgspec.json.encode(event))
        except _ERRORS:
            texts = {name: one_line(text, MAX_TEXT) for name, text in asdict(event).items() if type(text) is str}
            return _decode(msgspec.json.encode(replace(event, **texts)))
    except _ERRORS as error:
        return _placeholder(event.id, datetime.now(UTC), f"could not be stored ({error}): {event.code} {event.message}")


def decode_row(number: int, time: object, data: bytes | None) -> Event:
    """The event in a row of the store, or a placeholder if the row is damaged."""
    try:
        return replace(_decode(data or b""), id=number)
    except _ERRORS as error:
        when = datetime.now(UTC)
        if isinstance(time, float) and 0 <= time < LAST_TIME:
            when = datetime.fromtimestamp(time, UTC)
        return _placeholder(number, when, f"is damaged in the store ({error})")


def _decode(data: bytes) -> Event:
    """Decodes an event, and also refuses one that the API's messages can't hold."""
    if len(data) > MAX_BYTES:
        raise ValueError("it is too large")
    event = msgspec.json.decode(data, type=Event)
    if not event.time.tzinfo or not 0 <= event.time.timestamp() < LAST_TIME:
        raise ValueError("its time is out of range")
    if not (0 <= event.schema < 2**32 and -(2**31) <= (event.status or 0) < 2**31):
        raise ValueError("a number is out of range")
    return event


def _placeholder(number: int, time: datetime, problem: str) -> Event:
    message = one_line(f"passed over an event that {problem}")
    return Event(id=number, time=time, type=EventType.ACTION, code="event-skipped", message=message)
