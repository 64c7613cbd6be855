"""Events, and whose fault a job's failure was."""

from datetime import datetime

from msgspec import Struct

from nodevet.model.words import AGENT, Culprit, EventType, Remedy, Scope, Severity


class Event(Struct, frozen=True, kw_only=True):
    """One line of history. `id` rises by one with each event, and is the cursor of a stream."""

    schema: int = 1
    id: int = 0
    time: datetime
    type: EventType
    message: str
    check: str = ""
    subject: str = ""
    code: str = ""
    severity: Severity | None = None
    scope: Scope | None = None
    remedy: Remedy = Remedy.NONE
    was: Severity | None = None  # for a change that made a fault graver: its severity before
    shared: bool = False
    observed: bool = False
    silenced: bool = False
    capped: bool = False
    by: str = AGENT
    job: str = ""
    user: str = ""  # whose job it was
    status: int | None = None
    culprit: Culprit | None = None


class Spell(Struct, frozen=True, kw_only=True):
    """A span of time in which a fault stood, or the moment of an error that ends a job."""

    check: str
    subject: str
    code: str
    scope: Scope
    message: str
    shared: bool = False
    secondary: bool = False
    observed: bool = False  # so the guard leaves the job's status as it is
    since: datetime
    until: datetime | None = None


class Blame(Struct, frozen=True, kw_only=True):
    """Whose fault it was that a job failed."""

    schema: int = 1
    node: str
    culprit: Culprit
    reason: str
    faults: tuple[Spell, ...] = ()
    nodes: tuple[str, ...] = ()  # those at fault
    suspects: tuple[str, ...] = ()  # those with weaker evidence against them

    @property
    def sentence(self) -> str:
        if self.culprit is Culprit.UNKNOWN:
            return f"cannot tell whether the node is at fault: {self.reason}"
        return f"the node is {'not at' if self.culprit is Culprit.JOB else 'at'} fault: {self.reason}"
