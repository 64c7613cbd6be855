"""Hosts that the hub lends to an autoscaler, as plain data. The JSON of these types is public interface."""

import re
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from nodevet.errors import BadInput


class Phase(StrEnum):
    """How far a leased host has got. Until `joined`, Ray shows this as the node's status."""

    WAITING = "waiting-for-host"
    CHECKING = "health-checking"
    STARTING = "starting-ray"
    JOINED = "joined"
    ENDED = "ended"


class Lease(Struct, frozen=True, kw_only=True):
    id: str
    pool: str
    host: str
    phase: Phase = Phase.WAITING
    address: str = ""  # by which Ray knows it, once it has joined
    tags: dict[str, str] = {}
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    within: float  # seconds in which it must join
    since: datetime  # when it last began to


class Leases(Struct, frozen=True, kw_only=True):
    schema: int = 1
    leases: tuple[Lease, ...]
    shortage: str = ""  # why there are fewer than were asked for


class LeaseRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """An autoscaler's request. Each uses some of the fields, and an older hub refuses only those that it lacks."""

    pool: str
    count: int = 0
    hosts: str = ""
    ids: tuple[str, ...] = ()
    tags: dict[str, str] = {}
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    within: float = 300


class HostReport(Struct, frozen=True, kw_only=True):
    """A report from a host's supervisor. The hub answers with the host's lease, when that changes or after `wait`."""

    pool: str
    host: str
    obstacle: str = ""  # why it should get no new lease
    lease: str = ""  # that it holds
    phase: Phase = Phase.WAITING
    address: str = ""
    wait: float = 0
    sender: str = ""  # one run of a supervisor, whose reports may overtake each other
    number: int = 0


def pool_named(pool: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", pool):
        raise BadInput(f"{pool[:80]!r} is not a pool's name: use up to 64 letters, digits and . _ -")
    return pool.lower()
