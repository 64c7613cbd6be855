"""Takes and keeps the holds of tests and repairs: one at a time, and only once the jobs have ended."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.admitted import AdmittedWork, overlaps
from nodevet.agent.handle import GpuWithholder, Scheduler
from nodevet.agent.job_counter import LONGEST_PAUSE, JobCounter
from nodevet.model import Hold, HoldKind, JobCountState, Mode, one_line
from nodevet.policy import holds, repairs
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after

if TYPE_CHECKING:
    from nodevet.agent.core import Agent

# All in seconds.
LEASE = 600.0  # for which a hold outlasts an agent that stays dead
ORPHAN_GRACE = 10.0  # for which a restarted agent keeps a hold, while the programs of the dead one end
GIVE_WAY_WITHIN = 8.0  # more than a test's time from SIGTERM to SIGKILL, and less than a gate waits for its answer
FIRST_GPU_PAUSE, LONGEST_GPU_PAUSE = 0.5, 5.0


class HoldLost(Exception):
    """A hold could not be taken, or had to end before its work was done."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass
class Claim:
    """A hold that a task of this agent owns."""

    hold: Hold
    limit: asyncio.Timeout  # expires to cancel that task
    stored: bool = False
    until_boot: bool = False  # a reboot has been asked for, so the hold outlasts the task
    lost: str = ""  # why the task was cancelled
    closing: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def gives_way(self) -> bool:
        return self.hold.admits_jobs and not self.hold.waiting

    def lose(self, reason: str) -> None:
        if not (self.lost or self.closing):
            self.lost = reason
            self.limit.reschedule(0)


class HoldKeeper:
    """Gives the node to one test or repair at a time. Maintenance is an operator's hold, and may stand beside it."""

    def __init__(self, agent: "Agent") -> None:
        self.schedulers: list[Scheduler] = []  # those that run now
        self.admitted = AdmittedWork()
        self._agent = agent
        self._ledger = agent.ledger
        self._counter = JobCounter(agent, lambda: self.schedulers)
        self._turn = asyncio.Lock()
        self._claim: Claim | None = None
        self._awaits_boot = False  # the last claim has left its hold standing

    @property
    def by_device(self) -> bool:
        """Whether single GPUs can be held while the others go on."""
        running = len(self.schedulers) >= len(self._agent.settings.schedulers)
        return running and all(isinstance(each, GpuWithholder) and each.withholds_gpus for each in self.schedulers)

    @property
    def at_work(self) -> HoldKind | None:
        """What is being done to the node now."""
        claim = self._claim
        return claim.hold.kind if claim and claim.stored and not (claim.hold.waiting or claim.closing) else None

    @property
    def counts_placed(self) -> bool:
        """Whether a hold waits for the jobs that a scheduler has placed here, and so must let them go on."""
        return bool(self._agent.settings.schedulers or self.admitted.slurm_jobs)

    @contextlib.asynccontextmanager
    async def take(
        self,
        kind: HoldKind,
        by: str,
        reason: str,
        *,
        subjects: Collection[str] = (),
        gives_way: bool = False,
        on_wait: Callable[[str], object] = lambda sentence: None,
    ) -> AsyncIterator[None]:
        """Keeps new work out, waits for the jobs to end, and runs the block. `on_wait` is told what it waits for.

        With `gives_way` it keeps nobody out and waits for nothing: it raises `HoldLost` if the node is not idle, and
        cancels the block to raise it when work comes. A hold in observe mode waits, and then gives way like that.
        """
        report = _without_repeats(on_wait)
        if gives_way and (other := self._find_other(with_maintenance=True)):
            raise HoldLost(other)
        if other := self._find_other():
            report(other)
        async with self._turn:
            while other := self._find_unowned():
                report(other)
                await self._ledger.next_change().wait()
            hold = self._new_hold(kind, by, reason, subjects)
            hold = replace(hold, admits_jobs=gives_way or self._keeps_nobody_out, waiting=not gives_way)
            async with self._owning(hold, until_maintenance=gives_way) as claim:
                if gives_way:
                    await self._require_idle(hold.subjects)
                await self._begin(claim)
                if not gives_way:
                    await self._wait_until_idle(claim, report)
                yield

    @contextlib.asynccontextmanager
    async def take_for_repair(
        self, by: str, reason: str, subjects: Collection[str], *, quiet: bool = False
    ) -> AsyncIterator[Claim]:
        """Holds the node for a repair, which asks for the jobs itself. Raises `HoldLost` if a test holds it."""
        if self._turn.locked() or self._ledger.record.find_hold(HoldKind.TEST):
            raise HoldLost("a test holds the node")
        hold = self._new_hold(HoldKind.REPAIR, by, reason, subjects)
        async with self._turn, self._owning(hold, quiet=quiet) as claim:
            await self._begin(claim, quiet=quiet)
            yield claim

    async def make_way(self, gpus: Collection[str] | None) -> None:
        """Ends a hold that gives way, for work on these GPUs that may start. It returns once the hold is lifted."""
        claim, verdict = self._claim, self._ledger.verdict
        wanted = claim and claim.gives_way and policy.may_start(verdict, gpus)
        if claim and wanted and overlaps(policy.subjects_of(verdict, gpus), claim.hold.subjects):
            claim.lose("a job has come")
            await set_or_after(claim.ended, GIVE_WAY_WITHIN)

    def note_admission(self, pid: int, gpus: Collection[str] | None) -> None:
        """Notes that a gate says yes. Call it straight after `make_way`, so that no hold can begin in between."""
        self.admitted.note(pid, policy.subjects_of(self._ledger.verdict, gpus))

    async def run(self) -> None:
        """Ends the holds that no task owns, until cancelled: a dead agent's, and that of a reboot which never came."""
        ledger, loop = self._ledger, asyncio.get_running_loop()
        grace_ends = loop.time() + ORPHAN_GRACE
        while True:
            while self._claim:
                await self._claim.ended.wait()
            changed, pause = ledger.next_change(), None
            if hold := ledger.record.work_hold:
                if not self._awaits_boot and loop.time() < grace_ends:
                    pause = grace_ends - loop.time()
                elif self._awaits_boot and repairs.awaits_reboot(ledger.record, ledger.verdict, ledger.now()):
                    pause = LEASE / 4
                    if hold.until - datetime.now(UTC) < timedelta(seconds=LEASE / 2):
                        await ledger.apply(partial(holds.update, hold=replace(hold, until=_lease_end())))
                else:
                    why = "no reboot is awaited any more" if self._awaits_boot else "the agent was restarted"
                    await ledger.apply(partial(holds.end, kind=hold.kind, why=why))
            await set_or_after(changed, pause)

    @property
    def _keeps_nobody_out(self) -> bool:
        return self._agent.settings.agent.mode is Mode.OBSERVE or self._agent.withdrawn

    def _find_other(self, *, with_maintenance: bool = False) -> str | None:
        if with_maintenance and self._ledger.record.maintenance:
            return "the node is in maintenance"
        if self._claim:
            return f"a {self._claim.hold.kind} holds the node"
        return self._find_unowned() or ("a test is about to hold the node" if self._turn.locked() else None)

    def _find_unowned(self) -> str | None:
        hold = self._ledger.record.work_hold
        return f"an earlier {hold.kind} still holds the node" if hold else None

    def _new_hold(self, kind: HoldKind, by: str, reason: str, subjects: Collection[str]) -> Hold:
        # A reset's GPU is kept out by its fault already, so a wider hold would only refuse the jobs on the others.
        held = tuple(sorted(subjects)) if self.by_device or kind is HoldKind.REPAIR else ()
        return Hold(kind=kind, until=_lease_end(), by=one_line(by, 128), reason=one_line(reason), subjects=held)

    @contextlib.asynccontextmanager
    async def _owning(
        self, hold: Hold, *, until_maintenance: bool = False, quiet: bool = False
    ) -> AsyncIterator[Claim]:
        """Renews the hold during the block, cancels the block if the hold is lost, and lifts it at any exit."""
        claim = self._claim = Claim(hold, asyncio.timeout(None))
        watchers = [asyncio.create_task(self._keep(claim, until_maintenance)), asyncio.create_task(self._watch(claim))]
        try:
            async with claim.limit:
                yield claim
        except TimeoutError:
            if not claim.limit.expired():
                raise
            raise HoldLost(claim.lost) from None
        finally:
            claim.closing = True
            for task in watchers:
                task.cancel()
            try:
                if claim.stored and not claim.until_boot:
                    await self._ledger.apply(partial(holds.end, kind=hold.kind, why=claim.lost, quiet=quiet))
            finally:
                self._claim, self._awaits_boot = None, claim.until_boot
                claim.ended.set()

    async def _begin(self, claim: Claim, *, quiet: bool = False) -> None:
        claim.stored = True
        await self._ledger.apply(partial(holds.begin, hold=claim.hold, quiet=quiet))

    async def _update(self, claim: Claim, **changes: bool) -> None:
        claim.hold = replace(claim.hold, until=_lease_end(), **changes)
        await self._ledger.apply(partial(holds.update, hold=claim.hold))

    async def _keep(self, claim: Claim, until_maintenance: bool) -> None:
        """Renews the hold, and follows what an operator does meanwhile."""
        ledger, kind, loop = self._ledger, claim.hold.kind, asyncio.get_running_loop()
        renew_at = loop.time() + LEASE / 2
        while True:
            changed = ledger.next_change()
            if claim.stored and not ledger.record.find_hold(kind) and kind is HoldKind.TEST:
                claim.lose("it ran out, or the node has rebooted")  # a repair is worse off if it is cut short
            elif until_maintenance and ledger.record.maintenance:
                claim.lose("the node is in maintenance")
            elif kind is HoldKind.TEST and claim.hold.admits_jobs != (self._keeps_nobody_out or claim.gives_way):
                await self._update(claim, admits_jobs=not claim.hold.admits_jobs)  # once it gives way, it always does
            if loop.time() >= renew_at:
                renew_at = loop.time() + LEASE / 2
                await self._update(claim)
            await set_or_after(changed, renew_at - loop.time())

    async def _watch(self, claim: Claim) -> None:
        """Has a hold that gives way end for a job that asked no gate."""
        while not (claim.stored and claim.gives_way):
            await self._ledger.next_change().wait()
        jobs = await self._counter.next_job(claim.hold.subjects)
        claim.lose("the jobs can't be counted" if jobs.state is JobCountState.UNKNOWN else "a job has come")

    async def _require_idle(self, subjects: Collection[str]) -> None:
        if time.monotonic() < self.admitted.settled_at(subjects):
            raise HoldLost("a job has just been let in")
        if (jobs := await self._counter.count(subjects)).count != 0:
            raise HoldLost(jobs.sentence)
        if busy := await self._find_busy_gpus(subjects):
            raise HoldLost(busy)

    async def _wait_until_idle(self, claim: Claim, report: Callable[[str], None]) -> None:
        subjects, tries = claim.hold.subjects, 0
        longest = LONGEST_PAUSE if self._agent.settings.schedulers else LONGEST_GPU_PAUSE  # each round counts again
        while True:
            if (pause := self.admitted.settled_at(subjects) - time.monotonic()) > 0:
                report("a job has just been let in")
                await asyncio.sleep(pause)
            began = time.monotonic()
            async with contextlib.aclosing(self._counter.counts(subjects)) as counts:
                async for jobs in counts:
                    await self._ledger.set_job_count(claim.hold, jobs.as_shown(admitting=claim.hold.admits_jobs))
                    if jobs.state is JobCountState.IDLE or (claim.hold.admits_jobs and jobs.count == 0):
                        break
                    report(jobs.sentence)
                    began = time.monotonic()
            admitting = claim.hold.admits_jobs
            if busy := await self._find_busy_gpus(subjects):
                report(busy)
                await asyncio.sleep(backoff(tries, FIRST_GPU_PAUSE, longest))
                tries += 1
            elif self.admitted.settled_at(subjects) <= began and admitting == claim.hold.admits_jobs:
                await self._update(claim, waiting=False)
                return

    async def _find_busy_gpus(self, subjects: Collection[str]) -> str | None:
        from nodevet.agent.busy_gpus import find_busy_gpus  # the idle agent does without it

        return await find_busy_gpus(self._agent, subjects)


def _lease_end() -> datetime:
    return (datetime.now(UTC) + timedelta(seconds=LEASE)).replace(microsecond=0)


def _without_repeats(call: Callable[[str], object]) -> Callable[[str], None]:
    last = ""

    def report(sentence: str) -> None:
        nonlocal last
        if last != (last := sentence):
            call(sentence)

    return report
