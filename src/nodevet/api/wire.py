"""Reads what another process sends: JSON, or the fields of a protobuf message.

The other process may be a newer release. So a reader ignores a field that it doesn't know, and takes an enum value
that it doesn't know as the value in `SAFE`. Configuration and what a user types are not read here, and stay strict.
"""

from enum import Enum
from typing import Any, TypeVar

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from nodevet.api.fleet import Disruption
from nodevet.api.leases import Phase
from nodevet.model import (
    Basis,
    Better,
    ClearsOn,
    Comparison,
    Culprit,
    Event,
    EventType,
    HoldKind,
    JobCountState,
    Outcome,
    Remedy,
    Scope,
    Severity,
    State,
    Verdict,
)

T = TypeVar("T")
SAFE: dict[type[Enum], Enum] = {
    State: State.PENDING,  # no work starts; `unhealthy` would let it start on any GPU that has no fault
    Severity: Severity.CRITICAL,
    Scope: Scope.NODE,
    Remedy: Remedy.INVESTIGATE,  # nothing is reset, rebooted or evicted
    ClearsOn: ClearsOn.OPERATOR,
    Outcome: Outcome.UNKNOWN,
    Culprit: Culprit.UNKNOWN,
    JobCountState: JobCountState.UNKNOWN,  # the node is not taken for idle
    EventType: EventType.ACTION,  # it opens and clears nothing
    Disruption: Disruption.REBOOT,  # of a permit that is held, which then counts longest; a request is refused
    HoldKind: HoldKind.MAINTENANCE,  # it keeps work out
    Comparison: Comparison.NOT_COMPARED,
    Basis: Basis.BEST_SIBLINGS,  # an outlier only warns
    Better: Better.HIGHER,
    Phase: Phase.STARTING,  # the lease is kept, but its host is not ready
}


def from_fields(fields: dict[str, Any], kind: type[T]) -> T:
    """Converts the fields of a protobuf message, or raises `msgspec.ValidationError`."""
    try:
        return msgspec.convert(fields, kind, strict=False)  # protobuf gives 64-bit numbers as strings
    except msgspec.ValidationError:
        return msgspec.convert(_make_safe(fields, inspect.type_info(kind)), kind, strict=False)


def from_json(data: bytes | str, kind: type[T]) -> T:
    """Decodes JSON, or raises `msgspec.DecodeError`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        return msgspec.convert(_make_safe(msgspec.json.decode(data), inspect.type_info(kind)), kind)


def _make_safe(value: Any, info: inspect.Type) -> Any:
    """Replaces each unknown enum value in decoded JSON. Any other mistake is left for msgspec to report."""
    match info, value:
        case inspect.EnumType(cls), str() if all(value != known.value for known in cls):
            return SAFE.get(cls, value)
        case inspect.UnionType(types), _:
            for each in types:
                value = _make_safe(value, each)
        case inspect.CollectionType(item_type), list():
            return [_make_safe(item, item_type) for item in value]
        case inspect.DictType(_, value_type), dict():
            return {key: _make_safe(item, value_type) for key, item in value.items()}
        case inspect.StructType(cls, fields), dict():
            safe = value | {f.name: _make_safe(value[f.name], f.type) for f in fields if f.name in value}
            if issubclass(cls, Event) and safe.get("type") != value.get("type"):
                # The code keeps the type's name, and can't be taken for an action that we know.
                safe["code"] = f"unknown-{value['type'][:64]}.{value.get('code', '')}".rstrip(".")
            if issubclass(cls, Verdict):
                return _agree_with_faults(msgspec.convert(safe, cls, strict=False))
            return safe
    return value


def _agree_with_faults(verdict: Verdict) -> Verdict:
    """Makes a verdict unhealthy if a fault stops work, as one may now that its unknown severity is critical."""
    if verdict.state in (State.HEALTHY, State.DEGRADED) and any(fault.stops_work for fault in verdict.faults):
        return replace(verdict, state=State.UNHEALTHY)
    return verdict
