"""What the hub works out about its fleet, as plain data. The JSON of these types is public interface."""

from datetime import datetime

from msgspec import Struct


class Lemon(Struct, frozen=True, kw_only=True):
    node: str
    score: float
    reasons: tuple[str, ...]


class Lemons(Struct, frozen=True, kw_only=True):
    schema: int = 1
    days: int
    time: datetime | None = None  # when it was worked out
    lemons: tuple[Lemon, ...]  # the worst first


class Clique(Struct, frozen=True, kw_only=True):
    name: str
    hosts: str
    members: int
    usable: int
    odd: dict[str, str] = {}  # by node, how it differs from its peers


class Cliques(Struct, frozen=True, kw_only=True):
    schema: int = 1
    cliques: tuple[Clique, ...]
    unattached: str = ""  # the hosts that are in none
