"""Carries out a reset or a reboot, once the node holds no jobs. It is off unless there is a `[repair]` table."""

import asyncio
from functools import partial

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.handle import Rebooter, RepairError, Scheduler
from nodevet.agent.mirror import Mirror, forgets_at_boot
from nodevet.agent.settings import RepairOptions
from nodevet.api.fleet import Disruption
from nodevet.checks.attempt import attempt as try_check
from nodevet.checks.script import CommandLine, Script
from nodevet.config import Duration
from nodevet.errors import StoreError
from nodevet.model import PCI_ADDRESS, Decision, Granted, Mode, Outcome, Refused, Remedy
from nodevet.policy import repairs
from nodevet.policy.record import RepairAttempt
from nodevet.runtime.waiting import set_or_after


class Repairer:
    """Makes the repairs that are due. The verdict's `repair` says what it is doing, or waiting for."""

    def __init__(self, agent: Agent, mirror: Mirror) -> None:
        self.schedulers: list[Scheduler] = []
        self._agent = agent
        self._ledger = agent.ledger
        self._mirror = mirror

    @property
    def _rebooter(self) -> Rebooter | None:
        return next((scheduler for scheduler in self.schedulers if isinstance(scheduler, Rebooter)), None)

    async def run(self) -> None:
        while True:
            changed, options, status = self._ledger.next_change(), self._agent.settings.repair, ""
            try:
                if options and (attempt := await self._prepare(options)):
                    await self._carry_out(attempt, options)
            except RepairError as error:
                status = str(error)
            await self._ledger.remark(repair=status)
            await set_or_after(changed, options.every if options and status else None)

    async def _prepare(self, options: RepairOptions) -> RepairAttempt | None:
        """Runs the `before` command for the attempt that may start now, if any, and returns that attempt."""
        if not (attempt := await self._allowed_attempt(options)):
            return None
        await self._ledger.remark(repair=f"{attempt.remedy} of {attempt.subject} is under way")
        # The disk, or the command, may take long enough for an operator to step in. So we ask again afterwards.
        if not options.before:
            return self._due_attempt(options, expected=attempt)
        try:
            await self._run_command(options.before, attempt, options)
        except RepairError as error:
            await self._ledger.record_event("repair-hook-failed", f"repair.before: {error}; repairing all the same")
        return await self._allowed_attempt(options)

    async def _carry_out(self, attempt: RepairAttempt, options: RepairOptions) -> None:
        await self._ledger.apply(partial(repairs.begin, attempt=attempt))
        try:
            await self._require_stored(attempt)
            if attempt.remedy is Remedy.RESET_GPU:
                async with self._agent.pool.suspend_group("gpu"):  # even a brief poll would make the reset refuse
                    await self._run_command(options.reset_command, attempt, options)
            elif self._rebooter:
                await self._rebooter.reboot(attempt)
            else:
                await self._run_command(options.reboot_command, attempt, options)
        except RepairError as error:
            await self._ledger.apply(partial(repairs.finish, attempt=attempt, problem=str(error)))
            await self._ledger.remark(repair=str(error))
            await asyncio.sleep(options.every)  # what blocked it, such as a process that is ending, may pass
            raise
        await self._ledger.apply(partial(repairs.finish, attempt=attempt, problem=None))

    async def _allowed_attempt(self, options: RepairOptions) -> RepairAttempt | None:
        """The attempt that is due, if any. Raises `RepairError` if it may not start now."""
        if not (attempt := self._due_attempt(options)):
            return None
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
        answer = await self._is_idle(attempt, options) and await self._agent.permit(Disruption(attempt.remedy))
        if isinstance(answer, Refused):
            raise RepairError(f"waiting: {answer.reason}")
        return self._due_attempt(options, expected=attempt)  # the asking took time

    async def _is_idle(self, attempt: RepairAttempt, options: RepairOptions) -> Decision:
        if self._agent.settings.schedulers and not self.schedulers:
            return Refused("the scheduler has not been asked yet")
        for scheduler in self.schedulers:
            if self._agent.settings.agent.mode is Mode.OBSERVE:
                return Refused("nothing is repaired in observe mode")
            if not (answer := await scheduler.may_repair(attempt)):
                return answer
        try:
            if options.idle_command:
                await self._run_command(options.idle_command, attempt, options)
        except RepairError as busy:
            return Refused(str(busy))
        return Granted()

    def _due_attempt(self, options: RepairOptions, expected: RepairAttempt | None = None) -> RepairAttempt | None:
        """The attempt that the faults call for, if any. Raises `RepairError` if the policy holds it back."""
        ledger = self._ledger
        # The published verdict lags by a write, and what is being written may forbid the repair.
        for verdict in (ledger.verdict, policy.verdict(ledger.record, ledger.plan)):
            due = repairs.next_repair(ledger.record, verdict, ledger.now(), options.allowed)
            if isinstance(due, Refused):
                raise RepairError(due.reason)
            if not due:
                return None
        assert isinstance(due, RepairAttempt)
        if expected and due.remedy is not expected.remedy:
            raise RepairError("waiting: the remedy has changed")
        return due

    async def _require_stored(self, attempt: RepairAttempt) -> None:
        try:
            if self._ledger.trouble:
                raise StoreError(self._ledger.trouble.message)
            if attempt.remedy is Remedy.REBOOT:
                await self._mirror.write()
        except StoreError as error:
            raise RepairError(f"no {attempt.remedy}, as the attempt could not be stored: {error}") from None

    async def _run_command(self, command: CommandLine | None, attempt: RepairAttempt, options: RepairOptions) -> None:
        """Runs a command under the rules for a site's script. Raises `RepairError` unless it succeeds."""
        assert command
        slot = attempt.subject.partition(":")[2]
        address = f"{slot}.0" if PCI_ADDRESS.fullmatch(slot) else slot
        words = CommandLine(word.replace("{gpu}", address) for word in command)
        env = {
            "NODEVET_REMEDY": attempt.remedy.value,
            "NODEVET_SUBJECT": attempt.subject,
            "NODEVET_REASON": attempt.reason,
        }
        script = Script(command=words, env=env, timeout=Duration(options.timeout))
        script.identity = "of the repair"  # never two at once
        for finding in await try_check(script, self._agent.host.new_round()):
            if finding.outcome is not Outcome.PASS:
                raise RepairError(finding.message or f"{words[0]} failed")
