"""What a node is asked to do in a test of its allocation, and what it replies."""

from msgspec import Struct

from nodevet.checks.pytorch.pair_process import EndResult
from nodevet.model import ActiveTestReport, Untested
from nodevet.policy.plan import KnownCheck


class PairLink(Struct, frozen=True, kw_only=True):
    """A way to exchange data. Nodes are paired with those that have an equal one."""

    check: str
    subject: str  # a port, or the node for the all-reduce
    name: str  # of the measurement
    unit: str
    model: str
    setup: str
    tolerance: float
    round_seconds: float  # as planned


class Meeting(Struct, frozen=True, array_like=True):
    """Nodes that run one trial. They meet at the first."""

    nodes: tuple[str, ...]
    hosts: tuple[str, ...]  # of the first two
    ports: tuple[int, ...]


class CheckSettings(Struct, frozen=True, tag=True):
    """Asks only whether the node can read its configuration, and has these tests."""

    names: tuple[str, ...]


class TestAlone(Struct, frozen=True, tag=True):
    names: tuple[str, ...] = ()
    brief: bool = False  # only the built-in tests, in their short form
    seconds: float = 0.0  # of a burn-in
    scripts_within: float = 0.0  # if set, only the site's own tests run, for at most so many seconds in all


class TestAgain(Struct, frozen=True, tag=True):
    orders: dict[str, TestAlone]  # by node


class FindLinks(Struct, frozen=True, tag=True):
    names: tuple[str, ...]
    brief: bool


class Prepare(Struct, frozen=True, tag=True):
    link: PairLink
    nodes: tuple[str, ...]


class Meet(Struct, frozen=True, tag=True):
    link: PairLink
    groups: tuple[Meeting, ...]


class Finish(Struct, frozen=True, tag=True):
    pass


Order = CheckSettings | TestAlone | TestAgain | FindLinks | Prepare | Meet | Finish


class OrderReply(Struct, frozen=True, omit_defaults=True):
    """Which fields are set depends on the order."""

    report: ActiveTestReport | None = None
    checks: dict[str, KnownCheck] = {}  # how the node's configuration rates what its tests find
    has_scripts: bool = False  # that a brief test has left for later
    links: tuple[PairLink, ...] = ()
    untested: tuple[Untested, ...] = ()
    notes: tuple[str, ...] = ()
    host: str = ""
    port: int = 0
    result: EndResult | None = None
    broke: str = ""  # why the test could not run, which is no sign of a fault
