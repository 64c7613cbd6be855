"""What the agent does for a job's guard: lays the blame, and puts the outcome into the history."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nodevet.agent.handle import EndedJob, JobEnding, JobRun
from nodevet.agent.job_starts import JobStarts
from nodevet.agent.ledger import Ledger
from nodevet.api.serving.callers import Caller
from nodevet.errors import StoreError
from nodevet.model import Blame, Culprit, Event, EventType, Subject, one_line
from nodevet.policy import RecordChange, advance
from nodevet.policy.blame import LONGEST_DELAY, blame, job_subjects
from nodevet.runtime.rate_limit import TokenBucket

BURST = 100  # outcomes of one user, of each kind, that go into the history before the rate applies
ONE_EVERY = 60.0
MAX_SEARCHES = 8
MAX_UNEXPLAINED = 256  # jobs whose scheduler is being asked how they ended
WAIT_FOR_START = 1.0  # seconds that the Epilog of a failed job waits for its record
# A job that ended so on a sound node has only itself, or its owner, to thank.
_OWN_ENDINGS = (JobEnding.FAILED, JobEnding.TIMED_OUT, JobEnding.CANCELLED)
BlameSince = Callable[[datetime], Blame]


class Jobs:
    """Answers the guards' `blame` and `job` requests, at a limited rate for each user."""

    def __init__(self, ledger: Ledger) -> None:
        self.find_ending: Callable[[EndedJob], Awaitable[JobRun]] | None = None
        self._ledger = ledger
        self._starts = JobStarts()
        self._explaining: set[asyncio.Task[None]] = set()
        self._limits: dict[tuple[str, bool], TokenBucket] = {}
        self._searches: Counter[str] = Counter()
        self._recorded: deque[tuple[str, str]] = deque(maxlen=256)  # users and jobs, by their own guards

    async def blame(
        self, caller: Caller, since: datetime, until: datetime | None, gpus: Collection[str] | None
    ) -> Blame:
        answer = self._blame_as_of_now(until, gpus)(since)
        if answer.culprit is Culprit.JOB and (error := await self._find_job_error(caller, since, until, gpus)):
            return replace(answer, reason=f"{answer.reason}; a job's error was seen: {error}")
        return answer

    def _blame_as_of_now(self, until: datetime | None, gpus: Collection[str] | None) -> BlameSince:
        """The answer for any start of the job. What happens to the node from now on doesn't change it."""
        ledger, now = self._ledger, self._ledger.now()
        record = advance(ledger.record, ledger.plan, now).record  # the clock may have been set meanwhile
        return partial(blame, record, ledger.plan, ledger.verdict, until=until, gpus=gpus, now=now.time)

    async def _find_job_error(
        self, caller: Caller, since: datetime, until: datetime | None, gpus: Collection[str] | None
    ) -> str | None:
        """Searches the history for the first job's error in that time. A user may have only a few searches at once."""
        subjects = job_subjects(self._ledger.plan, self._ledger.verdict, gpus)
        if self._searches[caller.id] >= MAX_SEARCHES and not caller.operator:
            return None
        self._searches[caller.id] += 1
        try:
            with contextlib.suppress(StoreError):
                span = since.timestamp(), until.timestamp() if until else float("inf")
                async for event in self._ledger.journal.read_between(*span):
                    elsewhere = subjects is not None and Subject.is_gpu(event.subject) and event.subject not in subjects
                    if event.type is EventType.JOB_ERROR and not (event.culprit or elsewhere):
                        return event.message
            return None
        finally:
            self._searches -= Counter([caller.id])

    async def record(
        self, caller: Caller, job: str, status: int, culprit: Culprit | None = None, uid: int | None = None
    ) -> None:
        """Records a job's outcome as an event. It is rationed, so that no user can push faults out of the history."""
        now, job = self._ledger.now(), one_line(job, 64)
        # Only an operator, such as Slurm's epilog, may speak of another user's job.
        second_hand = caller.operator and uid is not None
        user = f"uid {uid}" if second_hand else caller.user
        if second_hand and self._take_guards_record(user, job):
            return
        self._limits = {key: limit for key, limit in self._limits.items() if not limit.is_full(now.clock)}
        limit = self._limits.setdefault((caller.id, bool(status)), TokenBucket(BURST, ONE_EVERY))
        if not caller.operator and not limit.try_take(now.clock):
            return
        if job and not second_hand and (user, job) not in self._recorded:
            self._recorded.append((user, job))
        how = f"failed with status {status}" if status else "succeeded"
        message = _describe(job, how, culprit)
        event = Event(
            time=now.time,
            type=EventType.JOB,
            message=message,
            job=job,
            status=status,
            culprit=culprit,
            by=caller.id,
            user=user,
        )
        await self._ledger.apply(lambda record, *_: RecordChange(record, [event]))

    async def record_refusal(self, caller: Caller, job: str, reason: str) -> None:
        """Records that a fault has kept a scheduled job from starting. `fleet report` counts it as saved."""
        job = one_line(job, 64)
        event = Event(
            time=self._ledger.now().time,
            type=EventType.ACTION,
            code="job-refused",
            message=one_line(f"refused job {job}: {reason}"),
            job=job,
            by=caller.id,
            user=caller.user,  # so other users don't see it
        )
        await self._ledger.apply(lambda record, *_: RecordChange(record, [event]))

    def note_start(self, caller: Caller, job: str) -> None:
        """Notes that a job begins, if an operator says so, as Slurm's Prolog does."""
        if caller.operator:
            self._starts.note(job[:64], self._ledger.now().clock)

    async def record_end(
        self, caller: Caller, job: EndedJob, since: datetime | None, gpus: Collection[str] | None
    ) -> None:
        """Records how a job ended, and whose fault that was. The scheduler is asked for what is missing."""
        caller.require_operator("record another user's job")
        now, began = self._ledger.now(), self._starts.take(job.id)
        if self._take_guards_record(f"uid {job.uid}", job.id):
            return
        if began is not None:  # better than the scheduler's time, which is by another machine's clock
            since = now.time - timedelta(seconds=now.clock - began)
        blame_since = self._blame_as_of_now(None, gpus)
        booted = self._ledger.record.rebooted

        def find_culprit(ending: JobEnding, start: datetime | None) -> Culprit | None:
            """None if it depends on a start that is not known."""
            if start and booted:  # the job may have woken the node, and has not run through its boot
                start = max(start, booted)
            starts = [start] if start else [now.time - LONGEST_DELAY, now.time]
            found = {_culprit_of_ending(blame_since(each), job, ending) for each in starts}
            return found.pop() if len(found) == 1 else None

        async def finish(asked: Awaitable[JobRun] | None) -> None:
            run = await asked if asked else JobRun()
            ending = JobEnding.FAILED if job.status else run.ending
            start = since or (datetime.fromtimestamp(run.started, UTC) if run.started else None)
            culprit = None
            if ending and ending is not JobEnding.SUCCEEDED:
                culprit = find_culprit(ending, start) or Culprit.UNKNOWN
            await self._record_ending(caller, job, ending, culprit)

        known = job.status and find_culprit(JobEnding.FAILED, since)
        if known or not self.find_ending or len(self._explaining) >= MAX_UNEXPLAINED:
            await finish(None)
            return
        task = asyncio.create_task(finish(self.find_ending(job)))
        self._explaining.add(task)
        task.add_done_callback(self._explaining.discard)
        if job.status:
            await asyncio.wait([task], timeout=WAIT_FOR_START)

    async def _record_ending(
        self, caller: Caller, job: EndedJob, ending: JobEnding | None, culprit: Culprit | None
    ) -> None:
        how = f"failed with status {job.status}" if job.status else ending or "ended; the scheduler did not say how"
        # Of a job that was cancelled or timed out, it is news only if a fault was behind that.
        named = culprit if job.status or culprit in (Culprit.NODE, Culprit.SHARED) else None
        event = Event(
            time=self._ledger.now().time,
            type=EventType.JOB,
            message=_describe(job.id, how, named),
            job=job.id,
            status=job.status or (0 if ending is JobEnding.SUCCEEDED else None),
            culprit=culprit,
            by=caller.id,
            user=caller.user if job.uid is None else f"uid {job.uid}",
        )
        await self._ledger.apply(lambda record, *_: RecordChange(record, [event]))

    def _take_guards_record(self, user: str, job: str) -> bool:
        """Whether the job's own guard has recorded this run, and so has said more than its scheduler could."""
        found = (user, job) in self._recorded
        if found:
            self._recorded.remove((user, job))
        return found


def _culprit_of_ending(answer: Blame, job: EndedJob, ending: JobEnding) -> Culprit:
    """A sound node can't blame the job if another of its nodes may be at fault, or if the scheduler took it away."""
    if answer.culprit is Culprit.JOB and (job.nodes > 1 or ending not in _OWN_ENDINGS):
        return Culprit.UNKNOWN
    return answer.culprit


def _describe(job: str, how: str, culprit: Culprit | None) -> str:
    return f"{f'job {job}' if job else 'a job'} {how}" + (f"; at fault: {culprit}" if culprit else "")
