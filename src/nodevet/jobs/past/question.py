"""The question about one run of a job, and how a node's record answers it."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from nodevet.model import Blame, Culprit, Event, EventType, Spell
from nodevet.policy.blame import LONGEST_DELAY, describe, is_reboot

SECOND = timedelta(seconds=1)
NOTICING = timedelta(seconds=2)  # a scheduler cuts its times to the second, and a check takes a moment
RECORDING = timedelta(minutes=2)  # between a job's end and the event that a node has of it
LATE = timedelta(minutes=1)  # a fault that is found this soon after a job may be older than its end
NOT_THE_JOB = (Culprit.NODE, Culprit.SHARED)
BlameBetween = Callable[[datetime, datetime], Blame]


class AnswerSource(StrEnum):
    AGENT = "agent"
    HUB = "hub"
    SRUN = "srun"
    SLURM = "slurm"  # only the scheduler's state of the node
    NONE = "none"


class NodeAnswer(Struct, frozen=True, kw_only=True):
    """What is known of one node of the job. The culprit `job` says that the node was well."""

    node: str
    source: AnswerSource
    culprit: Culprit = Culprit.UNKNOWN
    reason: str
    faults: tuple[Spell, ...] = ()
    suspect: bool = False


class RunQuestion(Struct, frozen=True, kw_only=True):
    """One run of a job. Its `start` is None if the scheduler has forgotten it."""

    ids: tuple[str, ...]  # by which a node may know the job
    uid: int
    start: datetime | None
    end: datetime
    gpus: Mapping[str, list[str]] = {}  # by node; on any other, the job had them all

    @property
    def since(self) -> datetime:
        """A moment that is surely not before the job: a node may be mended in the very second in which a job starts."""
        return min(self.start + SECOND, self.until) if self.start else self.end

    @property
    def until(self) -> datetime:
        return min(self.end + NOTICING, datetime.now(UTC))

    def is_recorded_by(self, event: Event) -> bool:
        """Whether the event tells how this job ended. Any user can record any id, so it must be the owner's."""
        return event.type is EventType.JOB and event.job in self.ids and event.user == f"uid {self.uid}"


def answer_question(
    node: str, source: AnswerSource, question: RunQuestion, events: Iterable[Event], blame: BlameBetween
) -> NodeAnswer:
    """Asks a node's record about the run. `events` are the node's, from around the end of the job."""
    own = [each for each in events if question.is_recorded_by(each) and each.time >= (question.start or each.time)]
    recorded = min(own, key=lambda each: abs(each.time - question.end), default=None)
    until = question.until
    if recorded and (recorded.time >= question.end or not question.start):  # the checks ran afresh just before that
        until = min(recorded.time, until) if recorded.culprit is Culprit.JOB else recorded.time
    since = min(question.since, until)
    answer = to_answer(node, source, blame(since, until), until)
    if recorded and recorded.culprit is Culprit.JOB:
        # The node knew when the job really began, which for a job that has it booted may be after the scheduler's time.
        if answer.faults and all(is_reboot(fault) and fault.since < recorded.time for fault in answer.faults):
            reason = "it booted before the job began to run, and found no fault when the job ended"
            return NodeAnswer(node=node, source=source, culprit=Culprit.JOB, reason=reason)
        return answer
    if answer.faults:
        return answer
    if not question.start and (earlier := to_answer(node, source, blame(until - LONGEST_DELAY, until), until)).faults:
        if recorded and recorded.culprit in NOT_THE_JOB:
            return earlier
        reason = f"the run's start is not known, and a fault ended shortly before the run did: {earlier.reason}"
        return NodeAnswer(node=node, source=source, reason=reason, suspect=True)
    later = () if recorded else blame(since, min(question.end + LATE, datetime.now(UTC))).faults
    if later and later[0].since > until:
        return replace(answer, reason=f"a fault was found just after the job: {describe(later[0])}", suspect=True)
    return answer


def to_answer(node: str, source: AnswerSource, blame: Blame, end: datetime) -> NodeAnswer:
    """An agent's answer as a node's. One of 0.1.0 also blames faults that ended long before the job."""
    faults = tuple(fault for fault in blame.faults if not fault.until or fault.until >= end - LONGEST_DELAY)
    if faults == blame.faults:
        return NodeAnswer(node=node, source=source, culprit=blame.culprit, reason=blame.reason, faults=faults)
    if not faults:
        reason = f"a fault ended too long before the job did to be blamed: {blame.reason}"
        return NodeAnswer(node=node, source=source, culprit=Culprit.JOB, reason=reason)
    return blame_faults(node, source, faults)


def blame_faults(node: str, source: AnswerSource, faults: tuple[Spell, ...]) -> NodeAnswer:
    """The answer that blames these faults, of which the first is the likeliest cause."""
    culprit = Culprit.SHARED if faults[0].shared else Culprit.NODE
    return NodeAnswer(node=node, source=source, culprit=culprit, reason=describe(faults[0]), faults=faults)
