"""What the hub works out about its fleet, as plain data. The JSON of these types is public interface."""

from collections import Counter
from datetime import datetime

from msgspec import Struct

from nodevet.model import Remedy, Severity
from nodevet.model.facts import ABSENT, CONFIG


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


class FactValue(Struct, frozen=True, kw_only=True):
    """One value of a fact, and the peers that have it."""

    value: str
    count: int  # in the whole fleet
    hosts: str  # only those that were asked about, and none for a majority
    devices: dict[str, str] = {}  # which of those hosts have which odd devices, such as `mlx5_2 port 1: 200 Gb/s`


class Difference(Struct, frozen=True, kw_only=True):
    """A fact on which some nodes with the same hardware disagree."""

    hardware: str
    fact: str  # such as `driver`, or `config checks.scratch`
    expected: FactValue | None  # the majority's; None if there is none, and then no node is blamed
    values: tuple[FactValue, ...]  # the others, the commonest first
    undecided: str = ""  # why nothing is expected


def describe_difference(fact: str, value: str, expected: FactValue) -> str:
    """Says how a node differs from the majority of its peers."""
    peers = f"{expected.count} peers"
    if not fact.startswith(CONFIG):
        return f"{fact}: {value}, while {peers} have {expected.value}"
    table = f"[{fact.removeprefix(CONFIG)}]"
    if value == ABSENT:
        return f"configuration: lacks {table}, which {peers} have"
    if expected.value == ABSENT:
        return f"configuration: has {table}, which {peers} lack"
    return f"configuration: {table} differs from that of {peers}"


class PeerGroup(Struct, frozen=True, kw_only=True):
    """The nodes with the same hardware."""

    hardware: str
    count: int  # in the whole fleet
    hosts: str  # only those that were asked about


class Differences(Struct, frozen=True, kw_only=True):
    schema: int = 1
    differences: tuple[Difference, ...]
    hosts: str = ""  # those that differ from a majority
    groups: tuple[PeerGroup, ...] = ()
    silent: str = ""  # hosts whose facts are the last that were heard
    without_facts: str = ""  # hosts that are compared only by their GPUs, driver and version of nodevet


class GpuStay(Struct, frozen=True, kw_only=True):
    """A time that a GPU spent in one slot, as far as the hub saw it."""

    node: str
    subject: str
    since: datetime
    until: datetime | None = None


class GpuFault(Struct, frozen=True, kw_only=True):
    """A fault that a GPU has had."""

    time: datetime
    node: str
    code: str
    severity: Severity
    remedy: Remedy
    message: str


class GpuHistory(Struct, frozen=True, kw_only=True):
    """Where one GPU has been, and its faults there. Both are oldest first."""

    serial: str  # empty if it has no real one
    uuid: str
    product: str
    stays: tuple[GpuStay, ...]
    faults: tuple[GpuFault, ...] = ()
    returned: datetime | None = None  # when it came back with a bad past, if it is still here

    @property
    def name(self) -> str:
        return self.serial or self.uuid

    @property
    def node(self) -> str:
        """The node that it is in now; empty if it is in none."""
        return self.stays[-1].node if self.stays and not self.stays[-1].until else ""

    @property
    def past(self) -> str:
        """Its critical faults in words, such as `xid-79 (2 times) on gpu017`; empty if it has had none."""
        by_node: dict[str, Counter[str]] = {}
        for fault in self.faults:
            if fault.severity is Severity.CRITICAL:
                by_node.setdefault(fault.node, Counter())[fault.code] += 1
        return "; ".join(
            ", ".join(code if count == 1 else f"{code} ({count} times)" for code, count in codes.items())
            + f" on {node}"
            for node, codes in by_node.items()
        )


class GpuHistories(Struct, frozen=True, kw_only=True):
    schema: int = 1
    gpus: tuple[GpuHistory, ...]
