"""What `fleet test` and the hub say to each other, as plain data."""

from msgspec import Struct

from nodevet.model import ActiveTestProgress, ActiveTestReport, Norm

RUN_LEASE = 120.0  # seconds for which a run outlasts its command's last step
MAX_STARTS = 1000  # nodes in one step


class RunRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Begins a run of the tests on many nodes. No node starts before a step names it."""

    hosts: str
    checks: tuple[str, ...] = ()  # none means all tests
    seconds: float = 0  # of a burn-in
    reason: str = ""


class RunBegun(Struct, frozen=True, kw_only=True):
    schema: int = 1
    run: str
    nodes: tuple[str, ...]


class RunStep(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Renews a run, and starts and drops some of its nodes. Sending it twice does no harm."""

    run: str
    round: int = 1  # a node runs its tests once in each
    start: dict[str, tuple[str, ...]] = {}  # by node, the tests to run
    drop: tuple[str, ...] = ()  # nodes whose results have arrived


class RunName(Struct, frozen=True, forbid_unknown_fields=True):
    run: str


class NodeTestState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far one node has come. With a report or a problem, it has ended."""

    progress: ActiveTestProgress | None = None
    report: ActiveTestReport | None = None
    problem: str = ""  # why there is no report


class RunState(Struct, frozen=True, kw_only=True):
    schema: int = 1
    nodes: dict[str, NodeTestState] = {}  # those of this round that were started, and not dropped


class FleetNorms(Struct, frozen=True, kw_only=True):
    schema: int = 1
    norms: dict[str, Norm]  # by `outliers.group_of`
