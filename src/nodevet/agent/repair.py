"""Carries out a reset or a reboot, once the node holds no jobs. It is off unless there is a `[repair]` table."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.handle import Rebooter, RepairError, Scheduler
from nodevet.agent.holds import Claim, HoldLost
from nodevet.agent.mirror import Mirror, forgets_at_boot
from nodevet.agent.repair_commands import CommandResult, address_of, run_command
from nodevet.agent.reset import procedure
from nodevet.agent.reset.clients import GpuClients
from nodevet.agent.settings import RepairOptions
from nodevet.api.fleet import Disruption
from nodevet.checks.script import CommandLine
from nodevet.errors import StoreError
from nodevet.model import AGENT, Decision, Granted, HoldKind, Mode, Refused, Remedy
from nodevet.policy import repairs
from nodevet.policy.record import RepairAttempt
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after

LONGEST_PAUSE = 120  # times `repair.every`; by default an hour, in which a hub's permit lapses and serves another node
RESTORE_AFTER, RESTORE_AT_LEAST_EVERY = 1.0, 600.0  # seconds


class PostponedReset(NamedTuple):
    """A reset that has to wait, and is no reason to reboot."""

    reason: str
    until: float  # monotonic
    refusals: int  # in a row


class Repairer:
    """Makes the repairs that are due. The verdict's `repair` says what it is doing, or waiting for."""

    def __init__(self, agent: Agent, mirror: Mirror, schedulers: list[Scheduler]) -> None:
        self._schedulers = schedulers  # it changes with a reload
        self._agent = agent
        self._ledger = agent.ledger
        self._mirror = mirror
        self._clients = GpuClients(agent, lambda: [] if agent.withdrawn else self._schedulers)
        self._clients_lock = asyncio.Lock()  # nothing is put back during a reset
        self._clients_left = asyncio.Event()
        self._postponed: dict[str, PostponedReset] = {}  # by subject
        self._options = agent.settings.repair

    @property
    def _rebooter(self) -> Rebooter | None:
        return next((scheduler for scheduler in self._schedulers if isinstance(scheduler, Rebooter)), None)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._restore_clients())
                await self._repair()
        finally:
            await self._clients.restore_at_exit()

    async def _restore_clients(self) -> None:
        """Starts the clients that a crash left stopped, or that would not start after a reset."""
        failures = 0
        while True:
            self._clients_left.clear()
            async with self._clients_lock:
                if failures or self._clients.any_stopped:
                    await self._clients.restore()
                failures = failures + 1 if self._clients.any_stopped else 0
            pause = backoff(failures - 1, RESTORE_AFTER, RESTORE_AT_LEAST_EVERY) if failures else None
            await set_or_after(self._clients_left, pause)

    async def _repair(self) -> None:
        while True:
            changed, options, status = self._ledger.next_change(), self._agent.settings.repair, ""
            # A refusal is forgotten with its fault, or when a reload may have mended its cause.
            faulty = {fault.subject for fault in self._ledger.verdict.faults if options == self._options}
            self._postponed = {subject: each for subject, each in self._postponed.items() if subject in faulty}
            self._options = options
            try:
                if options and (attempt := await self._allowed_attempt(options)):
                    await self._repair_under_hold(attempt, options)
            except RepairError as error:
                status = str(error)
            await self._ledger.remark(repair=status)
            await set_or_after(changed, options.every if options and status else None)

    async def _repair_under_hold(self, attempt: RepairAttempt, options: RepairOptions) -> None:
        """A reset holds only its device. Until a reboot's hold, jobs could start on the GPUs that have no fault."""
        reboots, problem = attempt.remedy is Remedy.REBOOT, None
        subjects, was_open = () if reboots else (attempt.subject,), policy.may_start(self._ledger.verdict, ())
        holding = self._agent.holds.take_for_repair(
            AGENT, attempt.reason, subjects, quiet=bool(self._refusals(attempt))
        )
        try:
            async with holding as claim:
                if reboots and was_open and isinstance(answer := await self._is_idle(attempt, options), Refused):
                    raise RepairError(f"waiting: {answer.reason}")
                if due := await self._prepare(attempt, options):
                    if (due.remedy, due.subject) != (attempt.remedy, attempt.subject) and not reboots:
                        raise RepairError("waiting: the repair has changed")  # and the hold doesn't cover it
                    problem = await self._carry_out(due, options, claim)
        except HoldLost as error:
            raise RepairError(f"waiting: {error}") from None
        if problem:
            await self._ledger.remark(repair=problem)
            await asyncio.sleep(options.every)  # what made it fail may pass
            raise RepairError(problem)

    async def _prepare(self, attempt: RepairAttempt, options: RepairOptions) -> RepairAttempt | None:
        """Runs the `before` command, and returns the attempt that may start after it, if any."""
        if self._refusals(attempt):  # the evidence is saved, and the verdict goes on naming the holders
            return attempt
        await self._ledger.remark(repair=f"{attempt.remedy} of {attempt.subject} is under way")
        # The disk, or the command, may take long enough for an operator to step in. So we ask again afterwards.
        if not options.before:
            return self._due_attempt(options, expected=attempt)
        if problem := (await self._run_command(options.before, attempt, options)).problem:
            await self._ledger.record_event("repair-hook-failed", f"repair.before: {problem}; repairing all the same")
        return await self._allowed_attempt(options)

    async def _carry_out(self, attempt: RepairAttempt, options: RepairOptions, claim: Claim) -> str | None:
        """Makes the attempt. Returns the problem, if it failed."""
        await self._ledger.apply(partial(repairs.begin, attempt=attempt, again=bool(self._refusals(attempt))))
        if attempt.remedy is Remedy.REBOOT:
            claim.until_boot = True  # beforehand: the shutdown may stop us while the command still runs
            problem = await self._reboot(attempt, options)
            claim.until_boot = not problem
        elif isinstance(result := await self._reset(attempt, options), Refused):
            refusals = self._refusals(attempt)
            pause = backoff(refusals, options.every, options.every * LONGEST_PAUSE)
            reason = self._postpone(attempt, result, pause, refusals + 1)
            await self._ledger.apply(partial(repairs.cancel, attempt=attempt, reason=None if refusals else reason))
            raise RepairError(f"waiting: {reason}")
        else:
            self._postponed.pop(attempt.subject, None)
            problem = result.problem if result else None
        await self._ledger.apply(partial(repairs.finish, attempt=attempt, problem=problem))
        return problem

    async def _reboot(self, attempt: RepairAttempt, options: RepairOptions) -> str | None:
        """Asks for a reboot. Returns the problem, if there is one."""
        try:
            await self._require_stored(attempt)
            if not self._rebooter:
                assert options.reboot_command
                return (await self._run_command(options.reboot_command, attempt, options)).problem
            await self._rebooter.reboot(attempt)
        except RepairError as error:
            return str(error)
        return None

    async def _reset(self, attempt: RepairAttempt, options: RepairOptions) -> procedure.ResetResult:
        try:
            await self._require_stored(attempt)
        except RepairError as error:
            return Refused(str(error))
        host, address = self._agent.host, address_of(attempt.subject)
        # Even a brief poll of ours would make the reset refuse.
        async with self._clients_lock, self._agent.pool.suspend_group("gpu"):
            if options.reset_command:
                done = await self._run_command(options.reset_command, attempt, options)
                return await procedure.judge_reset(host, address, done)
            may_go_on = partial(self._may_go_on, attempt, options)
            result = await procedure.reset_gpu(host, address, self._clients, may_go_on)
            await self._clients.restore()
        self._clients_left.set()
        return result

    async def _may_go_on(self, attempt: RepairAttempt, options: RepairOptions) -> Decision:
        """Whether a reset that has begun is still wanted, and still hits no job."""
        if not (answer := await self._is_idle(attempt, options)):
            return answer
        verdict = self._ledger.verdict
        faulty = any(fault.stops_work and fault.subject == attempt.subject for fault in verdict.faults)
        return Granted() if faulty and not verdict.maintenance else Refused("the reset is no longer called for")

    def _refusals(self, attempt: RepairAttempt) -> int:
        postponed = self._postponed.get(attempt.subject)
        return postponed.refusals if postponed and attempt.remedy is Remedy.RESET_GPU else 0

    def _postpone(self, attempt: RepairAttempt, answer: Refused, pause: float, refusals: int) -> str:
        reason = f"{attempt.subject} can't be reset yet: {answer.reason}"
        self._postponed[attempt.subject] = PostponedReset(reason, time.monotonic() + pause, refusals)
        return reason

    async def _allowed_attempt(self, options: RepairOptions) -> RepairAttempt | None:
        """The attempt that is due, if any. Raises `RepairError` if it may not start now."""
        if not (attempt := self._due_attempt(options)):
            return None
        if self._ledger.record.find_hold(HoldKind.TEST):  # before a permit is taken
            raise RepairError("waiting: a test holds the node")
        if self._ledger.trouble:
            raise RepairError("none while the store can't be written")
        if attempt.remedy is Remedy.REBOOT:
            if not self._rebooter and not options.reboot_command:
                raise RepairError("a reboot is needed, but there is no repair.reboot_command")
            if await forgets_at_boot(self._agent.settings.agent):
                advice = "set agent.mirror to shared storage"
                raise RepairError(f"a reboot is needed, but it would wipe the agent's state; {advice}")
            try:
                await self._mirror.write()
            except StoreError as error:
                raise RepairError(f"a reboot is needed, but {error}") from None
        elif (postponed := self._postponed.get(attempt.subject)) and time.monotonic() < postponed.until:
            raise RepairError(f"waiting: {postponed.reason}")
        answer = (
            await self._is_idle(attempt, options)
            and await self._is_free(attempt, options)
            and await self._agent.permit(Disruption(attempt.remedy))
        )
        if isinstance(answer, Refused):
            raise RepairError(f"waiting: {answer.reason}")
        return self._due_attempt(options, expected=attempt)  # the asking took time

    async def _is_idle(self, attempt: RepairAttempt, options: RepairOptions) -> Decision:
        if self._agent.settings.schedulers and self._agent.withdrawn:
            return Refused("the agent is withdrawn from the scheduler")
        if self._agent.settings.schedulers and not self._schedulers:
            return Refused("the scheduler has not been asked yet")
        for scheduler in self._schedulers:
            if self._agent.settings.agent.mode is Mode.OBSERVE:
                return Refused("nothing is repaired in observe mode")
            if not (answer := await scheduler.may_repair(attempt)):
                return answer
        if options.idle_command and (busy := (await self._run_command(options.idle_command, attempt, options)).problem):
            return Refused(busy)
        return Granted()

    async def _is_free(self, attempt: RepairAttempt, options: RepairOptions) -> Decision:
        """Refuses a reset of ours that would be refused anyway, so that it stops no client and takes no permit."""
        if attempt.remedy is Remedy.REBOOT or options.reset_command:
            return Granted()
        if isinstance(answer := await procedure.is_free(self._agent.host, address_of(attempt.subject)), Refused):
            return Refused(self._postpone(attempt, answer, options.every, self._refusals(attempt)))
        return answer

    def _due_attempt(self, options: RepairOptions, expected: RepairAttempt | None = None) -> RepairAttempt | None:
        """The attempt that the faults call for, if any. Raises `RepairError` if the policy holds it back."""
        ledger, postponed = self._ledger, sorted(self._postponed, key=lambda subject: self._postponed[subject].until)
        # The published verdict lags by a write, and what is being written may forbid the repair.
        for verdict in (ledger.verdict, policy.verdict(ledger.record, ledger.plan)):
            due = repairs.next_repair(ledger.record, verdict, ledger.now(), options.allowed, postponed)
            if isinstance(due, Refused):
                raise RepairError(due.reason)
            if not due:
                return None
        assert isinstance(due, RepairAttempt)
        if expected and due.remedy is not expected.remedy:
            raise RepairError("waiting: the remedy has changed")
        if expected and due.remedy is Remedy.RESET_GPU and due.subject != expected.subject:
            raise RepairError("waiting: another GPU is to be reset first")  # which nobody has found idle
        return due

    async def _require_stored(self, attempt: RepairAttempt) -> None:
        try:
            if self._ledger.trouble:
                raise StoreError(self._ledger.trouble.message)
            if attempt.remedy is Remedy.REBOOT:
                await self._mirror.write()
        except StoreError as error:
            raise RepairError(f"no {attempt.remedy}, as the attempt could not be stored: {error}") from None

    async def _run_command(self, command: CommandLine, attempt: RepairAttempt, options: RepairOptions) -> CommandResult:
        words = [word.replace("{gpu}", address_of(attempt.subject)) for word in command]
        env = {
            "NODEVET_REMEDY": attempt.remedy.value,
            "NODEVET_SUBJECT": attempt.subject,
            "NODEVET_REASON": attempt.reason,
        }
        return await run_command(self._agent.host, words, options.timeout, repr(command), env)
