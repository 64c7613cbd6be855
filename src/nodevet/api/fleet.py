"""What the hub tells of its fleet, as plain data. The JSON of these types is public interface."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from nodevet.api.insights import GpuHistory
from nodevet.model import Event, EventType, JobCount, Remedy, State, Verdict

SILENT = "silent"
NAME_CLASH = "name-clash"
STATES = ("healthy", "degraded", "pending", "unhealthy", SILENT)
CLIQUE, DRIVER, GPU_COUNT = (f"nvidia.com/{name}" for name in ("gpu.clique", "cuda.driver-version.full", "gpu.count"))
MAX_MEASUREMENTS, MAX_GROUPS = 2000, 500  # that the hub keeps for one node
MAX_GROUP_LENGTH = 1000  # characters in a measurement's check, name, unit, model and setup together
MAX_SUBJECT_LENGTH = 256
# The verbs of orders that have no route of their own. An older agent refuses them.
CLEAR_VERIFY, SILENCE_FAULTS, TEST, CANCEL_TEST = "clear-verify", "silence-faults", "test", "cancel-test"


class Disruption(StrEnum):
    EVICT = "evict"
    RESET_GPU = "reset_gpu"
    REBOOT = "reboot"
    TEST = "test"  # of an idle node. It disrupts nothing, and has a limit of its own


class Verb(StrEnum):
    SILENCE = "silence"
    CLEAR = "clear"
    MAINTENANCE = "maintenance"


class OperatorNote(Struct, frozen=True, kw_only=True):
    """What an operator wrote about a node, such as a ticket."""

    text: str
    by: str
    time: datetime


class NoteGroup(OperatorNote, frozen=True, kw_only=True):
    """A note, and the nodes that have it."""

    count: int
    hosts: str


class Notes(Struct, frozen=True, kw_only=True):
    schema: int = 1
    notes: tuple[NoteGroup, ...]  # oldest first


class NoteRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The body of a request to add a note, or to remove some. It has one of `text`, `remove` and `remove_all`."""

    hosts: str = ""
    text: str = ""
    remove: str = ""  # the notes that have these whole words
    remove_all: bool = False


class NodeStatus(Verdict, frozen=True, kw_only=True):
    """A node's verdict as the hub shows it.

    A silent or unconfirmed node has the faults that it last reported. Its GPUs that were usable are `pending`, and its
    checks that passed are `unknown`.
    """

    state: str  # type: ignore[assignment]  # also `silent`
    since: datetime
    labels: dict[str, str] = {}
    version: str = ""
    name_clash: str = ""  # says which agents report under this name; the verdict is then the worst of theirs
    notes: tuple[OperatorNote, ...] = ()  # oldest first; none for a guest

    @property
    def is_capped(self) -> bool:
        return self.state == State.DEGRADED and any(fault.capped for fault in self.faults)  # `state` is no enum here


class NodeEvent(Event, frozen=True, kw_only=True):
    node: str  # "" for the fleet's own, such as a pause


class CauseVariant(Struct, frozen=True, kw_only=True):
    """Those nodes of a cause that have the same message and remedy."""

    message: str
    remedy: Remedy
    count: int
    hosts: str


class Cause(Struct, frozen=True, kw_only=True):
    """The nodes that are in one state for one reason."""

    state: str
    cause: str
    message: str  # what is true of all of them; `...` stands for the words that differ
    remedy: Remedy  # `none` unless all have the same
    count: int
    hosts: str
    since: datetime | None = None  # when it began on the first of them; None from a hub of 0.1.0
    latest: datetime | None = None  # and on the last
    capped: bool = False  # they have a critical fault, and only `max_out` keeps them in service
    remedies: tuple[Remedy, ...] = ()  # each that one of them has, if they differ
    variants: tuple[CauseVariant, ...] = ()  # if their messages or remedies differ: the commonest few


class JobGroup(JobCount, frozen=True, kw_only=True):
    """Nodes in maintenance that have the same count of jobs. `count` is that of each, and not their sum."""

    nodes: int
    hosts: str


class NextCommand(Struct, frozen=True, kw_only=True):
    """A command that an operator may want to run next."""

    purpose: str  # such as "If the check misfires"
    command: str  # quoted for a shell


class IncidentStatus(Struct, frozen=True, kw_only=True):
    id: int
    cause: str
    message: str
    opened: datetime  # when the hub saw that it is one
    count: int  # of the nodes that still have the fault
    hosts: str
    shared: tuple[str, ...]  # what they have in common
    agreed_by: str
    disruptive: bool = True  # else its nodes ask for no permits
    since: datetime | None = None  # when the fault began on the first node; None from a hub of 0.1.0
    capped: str = ""  # those of its hosts that `max_out` keeps in service
    commands: tuple[NextCommand, ...] = ()


class Permit(Struct, frozen=True, kw_only=True):
    node: str
    action: Disruption
    granted: datetime
    expires: datetime
    boot_id: str = ""


class Pause(Struct, frozen=True):
    since: datetime
    by: str
    reason: str


class Brake(Struct, frozen=True, kw_only=True):
    paused: Pause | None
    permits: tuple[Permit, ...]
    at_once: int
    this_hour: int
    per_hour: int


class FleetStatus(Struct, frozen=True, kw_only=True):
    schema: int = 1
    time: datetime
    counts: dict[str, int]
    causes: tuple[Cause, ...]
    incidents: tuple[IncidentStatus, ...]
    brake: Brake
    not_returned: str  # hosts whose maintenance has ended, and that haven't come back
    trouble: str = ""  # why this may be out of date
    name_clashes: dict[str, str] = {}  # by node
    reload_failed: str = ""  # hosts that run on their last good configuration
    history_lost: datetime | None = None  # when the database lost its content, if within the last week
    would_drain: str = ""  # hosts that take work only because of observe mode
    would_drain_causes: tuple[Cause, ...] = ()  # each with the state that its nodes would have
    jobs: tuple[JobGroup, ...] | None = None  # of the nodes in maintenance; None from a hub that can't count
    being_tested: str = ""  # hosts under a test's hold
    capped: str = ""  # hosts that have a critical fault, and take work only because of `max_out`
    notes: tuple[NoteGroup, ...] = ()  # those of the nodes in `causes` first, then the newest; none for a guest
    notes_left_out: int = 0  # of `notes`, which has a limit
    returned_gpus: tuple[GpuHistory, ...] = ()  # the latest that came back with a bad past in the last 30 days
    nodes: tuple[NodeStatus, ...] = ()


class History(Struct, frozen=True, kw_only=True):
    schema: int = 1
    events: tuple[NodeEvent, ...]
    next: str = ""  # ask again with this as `after`


class OperatorRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The body of an operator's request. Each uses some of the fields. An older hub refuses only those it lacks."""

    hosts: str = ""
    words: tuple[str, ...] = ()
    all: bool = False
    forget: bool = False  # for a clear: also accept that missing hardware is gone
    verify: bool = False  # for a clear: the faults stay until the node has passed its tests
    code: str = ""  # for a silence: only the faults with this code
    subject: str = ""  # likewise
    seconds: float = 0
    incident: int = 0
    reason: str = ""
    wait: float = 10  # seconds, for the nodes' answers


class Receipt(Struct, frozen=True, kw_only=True):
    """What a command did. All but `message` and `jobs` are host lists."""

    schema: int = 1
    message: str = ""
    done: str = ""  # when maintenance begins: only the nodes that are idle
    unchanged: str = ""
    waiting: str = ""  # they get the order when they are next heard
    failed: dict[str, str] = {}  # by the problem
    not_returned: str = ""
    jobs: tuple[JobGroup, ...] | None = None  # only when maintenance begins, and from a hub that can count
    ended: str = ""  # their maintenance ended before the command did


def skipped_event(number: int, time: datetime, why: str) -> Event:
    """Makes the event that replaces one which can't be passed on, so that the later ones can be."""
    message = f"an event is only in the node's own history: {why}"
    return Event(id=number, time=time, type=EventType.ACTION, code="event-skipped", message=message)
