"""Carries out a reset or a reboot, once the node holds no jobs. It is off unless there is a `[repair]` table."""

import asyncio
from functools import partial

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.interfaces import Rebooter, Scheduler
from nodevet.agent.mirror import Mirror, forgets_at_boot
from nodevet.agent.settings import RepairOptions
from nodevet.api.fleet import Disruption
from nodevet.checks.attempt import attempt as try_check
from nodevet.checks.script import CommandLine, Script
from nodevet.config import Duration
from nodevet.model import Outcome, Remedy
from nodevet.policy import repairs
from nodevet.policy.record import Attempt
from nodevet.runtime.waiting import set_or_after


class Repairer:
    def __init__(self, agent: Agent, mirror: Mirror) -> None:
        self.schedulers: list[Scheduler] = []
        self._agent = agent
        self._ledger = agent.ledger
        self._mirror = mirror

    @property
    def _rebooter(self) -> Rebooter | None:
        return next((scheduler.rebooter for scheduler in self.schedulers if scheduler.rebooter), None)

    async def attend(self) -> None:
        """For ever. The verdict's `repair` says what it is waiting for."""
        while True:
            changed, options = self._ledger.next_change(), self._agent.settings.repair
            status = await self._step(options) if options else ""
            await self._ledger.remark(repair=status)
            await set_or_after(changed, options.every if options and status else None)

    async def _step(self, options: RepairOptions) -> str:
        if isinstance(attempt := await self._ready(options), str):
            return attempt
        await self._ledger.remark(repair=f"{attempt.remedy} of {attempt.subject} is under way")
        if options.before and (problem := await self._run(options.before, attempt, options)):
            await self._ledger.record_event("repair-hook-failed", f"repair.before: {problem}; repairing all the same")
        # The hook, or the disk, may have taken long enough for an operator to step in.
        attempt = await self._ready(options) if options.before else self._still_due(attempt, options)
        if isinstance(attempt, str):
            return attempt
        await self._ledger.apply(partial(repairs.begin, attempt=attempt))
        if problem := await self._unrecorded(attempt):
            problem = f"no {attempt.remedy}, as the attempt could not be stored: {problem}"
        elif attempt.remedy is Remedy.RESET_GPU:
            problem = await self._reset(attempt, options)
        elif self._rebooter:
            problem = await self._rebooter.reboot(attempt)
        else:
            problem = await self._run(options.reboot_command, attempt, options)
        await self._ledger.apply(partial(repairs.finish, attempt=attempt, problem=problem))
        if problem:
            await self._ledger.remark(repair=problem)
            await asyncio.sleep(options.every)  # what blocked it, such as a process that is ending, may pass
        return problem

    async def _ready(self, options: RepairOptions) -> Attempt | str:
        if isinstance(attempt := self._due(options), str):
            return attempt
        if self._ledger.trouble:
            return "none while the store can't be written"
        if attempt.remedy is Remedy.REBOOT:
            if not self._rebooter and not options.reboot_command:
                return "a reboot is needed, but there is no repair.reboot_command"
            if await forgets_at_boot(self._agent.settings.agent):
                return "a reboot is needed, but it would wipe the agent's state; set agent.mirror to shared storage"
            if problem := await self._mirror.flush():
                return f"a reboot is needed, but {problem}"
        if self._agent.settings.parts and not self.schedulers:
            return "waiting: the scheduler has not been asked yet"
        for scheduler in self.schedulers:
            if obstacle := await scheduler.obstacle(attempt):
                return f"waiting: {obstacle}"
        if options.idle_command and (busy := await self._run(options.idle_command, attempt, options)):
            return f"waiting: {busy}"
        if refusal := await self._agent.permit(Disruption(attempt.remedy)):
            return f"waiting: {refusal}"
        return self._still_due(attempt, options)  # the asking took time

    def _still_due(self, attempt: Attempt, options: RepairOptions) -> Attempt | str:
        again = self._due(options)
        return again if isinstance(again, str) or again.remedy is attempt.remedy else "waiting: the remedy has changed"

    def _due(self, options: RepairOptions) -> Attempt | str:
        ledger = self._ledger
        due = partial(repairs.due, ledger.record, now=ledger.now(), allowed=options.allowed)
        # The published verdict lags by a write, and what is being written may forbid the repair.
        return why if isinstance(why := due(ledger.verdict), str) else due(policy.verdict(ledger.record, ledger.plan))

    async def _unrecorded(self, attempt: Attempt) -> str:
        if self._ledger.trouble:
            return self._ledger.trouble.message
        return await self._mirror.flush() if attempt.remedy is Remedy.REBOOT else ""

    async def _reset(self, attempt: Attempt, options: RepairOptions) -> str:
        async with self._agent.pool.holding_off("gpu"):  # even a brief look would make the reset refuse
            return await self._run(options.reset_command, attempt, options)

    async def _run(self, command: CommandLine | None, attempt: Attempt, options: RepairOptions) -> str:
        """Why it did not succeed, or "". It is held to the same rules as a site's script."""
        assert command
        address = f"{attempt.subject.removeprefix('gpu:')}.0"
        words = CommandLine(word.replace("{gpu}", address) for word in command)
        facts = {
            "NODEVET_REMEDY": attempt.remedy.value,
            "NODEVET_SUBJECT": attempt.subject,
            "NODEVET_REASON": attempt.reason,
        }
        script = Script(command=words, env=facts, timeout=Duration(options.timeout))
        script.identity = "of the repair"  # never two at once
        findings = await try_check(script, self._agent.host.new_round())
        return next((finding.message for finding in findings if finding.outcome is not Outcome.PASS), "")
