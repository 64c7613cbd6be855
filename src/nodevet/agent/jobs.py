"""What the agent does for a job's guard: lays the blame, and puts the outcome into the history."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection
from datetime import datetime

from msgspec.structs import replace

from nodevet.agent.handle import EndedJob, JobEnding
from nodevet.agent.ledger import Ledger
from nodevet.api.serving.callers import Caller
from nodevet.errors import StoreError
from nodevet.model import Blame, Culprit, Event, EventType, one_line
from nodevet.policy import RecordChange, advance
from nodevet.policy.blame import blame
from nodevet.runtime.rate_limit import TokenBucket

BURST = 100  # outcomes of one user, of each kind, that go into the history before the rate applies
ONE_EVERY = 60.0
MAX_SEARCHES = 8
MAX_UNEXPLAINED = 256  # jobs whose scheduler is being asked how they ended


class Jobs:
    """Answers the guards' `blame` and `job` requests, at a limited rate for each user."""

    def __init__(self, ledger: Ledger) -> None:
        self.find_ending: Callable[[EndedJob], Awaitable[JobEnding | None]] | None = None
        self._ledger = ledger
        self._explaining: set[asyncio.Task[None]] = set()
        self._limits: dict[tuple[str, bool], TokenBucket] = {}
        self._searches: Counter[str] = Counter()
        self._recorded: deque[tuple[str, str]] = deque(maxlen=256)  # users and jobs, by their own guards

    async def blame(
        self, caller: Caller, since: datetime, until: datetime | None, gpus: Collection[str] | None
    ) -> Blame:
        ledger = self._ledger
        record = advance(ledger.record, ledger.plan, ledger.now()).record  # the clock may have been set meanwhile
        answer = blame(record, ledger.plan, ledger.verdict, since, until, gpus)
        if answer.culprit is Culprit.JOB and (error := await self._find_job_error(caller, since, until)):
            return replace(answer, reason=f"{answer.reason}; a job's error was seen: {error}")
        return answer

    async def _find_job_error(self, caller: Caller, since: datetime, until: datetime | None) -> str | None:
        """Searches the history for the first job's error in that time. A user may have only a few searches at once."""
        if self._searches[caller.id] >= MAX_SEARCHES and not caller.operator:
            return None
        self._searches[caller.id] += 1
        try:
            with contextlib.suppress(StoreError):
                span = since.timestamp(), until.timestamp() if until else float("inf")
                async for event in self._ledger.journal.read_between(*span):
                    if event.type is EventType.JOB_ERROR:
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
        message = f"{f'job {job}' if job else 'a job'} {how}" + (f"; at fault: {culprit}" if culprit else "")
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

    async def record_end(self, caller: Caller, job: EndedJob) -> None:
        """Records how a job ended, once its scheduler has said. It doesn't wait for that."""
        caller.require_operator("record another user's job")
        if self._take_guards_record(f"uid {job.uid}", job.id):
            return
        if self.find_ending and len(self._explaining) < MAX_UNEXPLAINED:
            task = asyncio.create_task(self._record_ending(caller, job, self.find_ending(job)))
            self._explaining.add(task)
            task.add_done_callback(self._explaining.discard)
        else:
            await self._record_ending(caller, job, None)

    async def _record_ending(self, caller: Caller, job: EndedJob, asked: Awaitable[JobEnding | None] | None) -> None:
        ending = await asked if asked else None
        event = Event(
            time=self._ledger.now().time,
            type=EventType.JOB,
            message=f"job {job.id} {ending or 'ended; the scheduler did not say how'}",
            job=job.id,
            status=0 if ending is JobEnding.SUCCEEDED else None,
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
