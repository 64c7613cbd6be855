"""The records of the hub's present state, and their tables. Times are by the hub's clock."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from nodevet.api.fleet import SILENT, Pause, Permit
from nodevet.hub.sharing import share_pairs, share_verdict
from nodevet.hub.storage import RecordTable
from nodevet.model import Event, Fault, HoldKind, Maintenance, Remedy, State, Subject, Verdict, one_line


class NodeRecord(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    since: datetime  # of its state
    labels: dict[str, str] = {}
    facts: dict[str, str] = {}  # what the node is made of
    version: str = ""
    boot_id: str = ""
    silent: bool = False
    causes: dict[str, datetime] = {}  # what keeps work out, and since when
    maintenance: Maintenance | None = None  # it stays after its end, until the node is back
    name_clash: str = ""
    unconfirmed: bool = False  # never stored: it is shown as pending, since this hub can't know its state

    @property
    def state(self) -> str:
        return SILENT if self.silent else self.verdict.state.value

    @property
    def usable(self) -> bool:
        return not self.silent and self.verdict.state in (State.HEALTHY, State.DEGRADED)

    @property
    def being_tested(self) -> bool:
        return not self.silent and any(hold.kind is HoldKind.TEST for hold in self.verdict.holds)

    @property
    def out_for_test(self) -> bool:
        """Whether a test's hold keeps work out, and no fault does."""
        hold = self.verdict.closing_hold
        return self.state == State.PENDING and hold is not None and hold.kind is HoldKind.TEST

    @property
    def would_drain(self) -> bool:
        return self.usable and self.verdict.would_drain

    @property
    def disruptive_causes(self) -> set[str]:
        """The causes for which the node may ask for a permit: to evict, to reset or to reboot."""
        own = (fault for fault in self.verdict.faults if fault.stops_work and not fault.shared)
        return {cause_of(fault) for fault in own if fault.evicts or fault.remedy in (Remedy.RESET_GPU, Remedy.REBOOT)}

    def in_maintenance(self, now: datetime) -> bool:
        return bool(self.maintenance and now < self.maintenance.until)

    def not_returned(self, now: datetime) -> bool:
        return bool(self.maintenance and now >= self.maintenance.until and not self.usable)


class NodeReport(Struct, frozen=True, kw_only=True):
    """What one agent reports about its node."""

    verdict: Verdict
    labels: dict[str, str] = {}
    facts: dict[str, str] = {}  # what the node is made of
    version: str = ""
    boot_id: str = ""


class AgentStream(Struct, frozen=True, kw_only=True):
    """One of several streams under one name."""

    session: int
    hub: str
    agent: str  # where it runs, for people
    standing: NodeReport
    heard: datetime
    ended: datetime | None = None
    # These two count from the latest hello under this name.
    sent: tuple[float, float] | None = None  # its own hello and its latest message, by its own clock
    messages: int = 0
    gap: Event | None = None  # that it reported, and that may be false


class NodeConnection(Struct, frozen=True, kw_only=True):
    """Which hub and stream a node reports to. It changes far more often than the `NodeRecord`, so it is apart."""

    hub: str = ""  # none, once the node is silent
    session: int = 0  # of the latest stream
    cursor: int = 0
    cursor_time: float = 0.0  # of that event, by the node's clock
    highest: int = 0  # of the ids of its events
    greeted: float = 0.0  # when
    agent: str = ""  # where it runs, for people
    streams: tuple[AgentStream, ...] = ()  # oldest first, and only while there may be several agents

    def admits(self, session: int) -> bool:
        return session == self.session or any(each.session == session for each in self.streams)


class Order(Struct, frozen=True, kw_only=True):
    id: str
    verb: str  # a `Verb`, or a newer hub's, which is passed on for the agent to judge
    words: tuple[str, ...]
    given: datetime
    until: datetime | None
    by: str
    reason: str
    forget: bool = False
    changed: int | None = None  # None until the node has answered
    problem: str = ""


class Incident(Struct, frozen=True, kw_only=True):
    id: int
    cause: str
    message: str
    opened: datetime
    first: datetime  # when the fault began on the first node, and on the last
    last: datetime
    nodes: tuple[str, ...]  # those that still have it
    shared: tuple[str, ...] = ()
    agreed_by: str = ""
    disruptive: bool = True  # one of its nodes may ask for a permit because of it
    capped: tuple[str, ...] = ()  # those of its nodes that `max_out` keeps in service
    capping: bool = False  # it has had capped nodes, so every node with its cause belongs to it
    fleet_size: int = 0  # when `shared` was worked out


class Claim(Struct, frozen=True, kw_only=True):
    """A node that would be out only for faults that `max_out` applies to, and what the hub has decided about it."""

    causes: dict[str, datetime]  # and since when
    obeys: bool = True  # an agent of 0.1.0 goes out whatever the hub says
    absent: bool = False  # it is silent, so it neither keeps nor gets a slot
    slot: int = 0  # its number in the order in which they were given; 0 if it has none
    capped: bool = False  # with neither, it is out because an operator has agreed


class Fleet(Struct, frozen=True, kw_only=True):
    paused: Pause | None = None
    granted: tuple[datetime, ...] = ()  # within the last hour
    resting: dict[str, datetime] = {}  # nodes whose evictions outlasted a permit, and let others go first
    incidents: int = 0  # so far


def _compact(node: NodeRecord) -> NodeRecord:
    labels, facts = share_pairs(node.labels.items()), share_pairs(node.facts.items())
    return replace(node, verdict=share_verdict(node.verdict), labels=labels, facts=facts)


NODES = RecordTable("nodes", NodeRecord, _compact)
CONNECTIONS = RecordTable("ties", NodeConnection)  # by node; "ties" is its name in the database
ORDERS = RecordTable("orders", tuple[Order, ...])  # by node
PERMITS = RecordTable("permits", Permit)  # by node
INCIDENTS = RecordTable("incidents", Incident)  # the open ones, by id
CLAIMS = RecordTable("claims", Claim)  # by node
HUBS = RecordTable("hubs", datetime)  # until when each counts as alive
FLEET = RecordTable("fleet", Fleet)  # one record, named ""


def cause_of(fault: Fault | Event) -> str:
    """Names a fault in the same way on any node: without its GPU or port, or the check that saw an Xid."""
    device = Subject.device_kind(fault.subject)
    subject = "" if device or fault.subject == Subject.NODE else fault.subject
    check = "" if fault.code.startswith("xid-") else fault.check
    return one_line(" ".join(filter(None, (check, subject, fault.code))), 200)
