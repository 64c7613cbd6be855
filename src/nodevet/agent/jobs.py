"""What the agent does for a job's guard: lays the blame, and puts the outcome into the history."""

import contextlib
from collections.abc import Collection
from datetime import datetime

from msgspec.structs import replace

from nodevet.agent.callers import Caller
from nodevet.agent.ledger import Ledger
from nodevet.agent.store import StoreError
from nodevet.model import Blame, Culprit, Event, EventType, one_line
from nodevet.policy import Change
from nodevet.policy.blame import blame

BURST = 100  # outcomes of one user, of each kind, that go into the history before the rate applies
ONE_EVERY = 60.0


class Jobs:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._spent: dict[tuple[str, bool], float] = {}

    async def blame(self, since: datetime, until: datetime | None, gpus: Collection[str] | None) -> Blame:
        ledger = self._ledger
        answer = blame(ledger.record, ledger.plan, ledger.verdict, since, until, gpus)
        if answer.culprit is Culprit.JOB:
            with contextlib.suppress(StoreError):
                async for event in ledger.journal.between(
                    since.timestamp(), until.timestamp() if until else float("inf")
                ):
                    if event.type is EventType.JOB_ERROR:
                        return replace(answer, reason=f"{answer.reason}; a job's error was seen: {event.message}")
        return answer

    async def record(
        self, caller: Caller, job: str, status: int, culprit: Culprit | None = None, uid: int | None = None
    ) -> None:
        """Only ever an event, whoever says it. It is rationed, so that no user can push faults out of the history."""
        now = self._ledger.now()
        self._spent = {key: spent for key, spent in self._spent.items() if spent > now.clock}
        spent = self._spent.get((caller.id, bool(status)), now.clock) + ONE_EVERY
        if spent > now.clock + BURST * ONE_EVERY and not caller.operator:
            return
        self._spent[caller.id, bool(status)] = spent
        job = one_line(job, 64)
        how = f"failed with status {status}" if status else "succeeded"
        message = f"{f'job {job}' if job else 'a job'} {how}" + (f"; at fault: {culprit}" if culprit else "")
        # Only an operator, such as Slurm's epilog, may speak of another user's job.
        user = f"uid {uid}" if caller.operator and uid is not None else caller.id.removeprefix("guest ")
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
        await self._ledger.apply(lambda record, *_: Change(record, [event]))
