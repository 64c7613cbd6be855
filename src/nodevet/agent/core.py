"""The agent: checks on timers, one ledger, and what callers may ask of them."""

import asyncio
import contextlib
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec.structs import replace

from nodevet import __version__, policy
from nodevet.agent.callers import Caller
from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import Runner
from nodevet.agent.settings import Settings
from nodevet.agent.store import Store
from nodevet.host import Host
from nodevet.model import DEEP, Event, EventType, Verdict

RECHECK = 5.0  # seconds between runs of a check that keeps the node pending, and between tries of a full disk
_NEED_A_RESTART = ("endpoint", "listen", "state_dir", "root")


class Agent:
    def __init__(self, settings: Settings) -> None:
        options = settings.agent
        self.settings = settings
        self.host = Host(options.root)
        self.store = Store(options.state_dir, options.history_for, options.history_events)
        self.ledger = Ledger(settings.plan, self.host, self.store)
        self.runner = Runner(self.host, self.ledger)
        self.runner.configure(settings.checks)

    async def prepare(self) -> None:
        """Makes the stored verdict fit to be served: the node may have rebooted since."""
        await self.ledger.apply(policy.advance)

    async def start(self) -> None:
        await self.ledger.tell("started", f"nodevet {__version__} started with {len(self.settings.checks)} checks")
        self.runner.nudge(self.runner.select())
        self.runner.set_timers()

    async def attend(self) -> None:
        """For ever: does what the record calls for, when it changes or its time comes."""
        ledger, loop = self.ledger, asyncio.get_running_loop()
        recheck_at = loop.time() + RECHECK
        while True:
            changed = ledger.next_change()
            self.runner.nudge(policy.deep_checks_due(ledger.record, ledger.plan))
            waits = [(silence.until - datetime.now(UTC)).total_seconds() for silence in ledger.verdict.silences]
            if ledger.record.pending or ledger.trouble:
                waits.append(recheck_at - loop.time())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), max(0.01, min(*waits, 60)) if waits else None)
            await ledger.apply(policy.advance)
            if loop.time() >= recheck_at:
                recheck_at = loop.time() + RECHECK
                self.runner.nudge(ledger.verdict.waiting_for)

    async def reload(self, new: Settings) -> None:
        old = self.settings
        kept = {key: getattr(old.agent, key) for key in _NEED_A_RESTART}
        waiting = [f"agent.{key}" for key, value in kept.items() if getattr(new.agent, key) != value]
        waiting += [table for table in ("tls", "metrics") if getattr(new, table) != getattr(old, table)]
        self.settings = replace(new, agent=replace(new.agent, **kept), tls=old.tls, metrics=old.metrics)
        self.store.keep_for, self.store.keep_events = new.agent.history_for, new.agent.history_events
        self.ledger.plan = self.settings.plan
        changed = self.runner.configure(new.checks)
        self.runner.set_timers()
        self.runner.start(name for name in changed if not new.checks[name].deep)
        await self.ledger.apply(policy.advance)
        later = f"; a change of {', '.join(waiting)} needs a restart" if waiting else ""
        await self.ledger.tell("reloaded", f"reloaded the configuration, with {len(new.checks)} checks{later}")

    async def run_checks(self, caller: Caller, names: Iterable[str] = (), groups: Iterable[str] = ()) -> Verdict:
        groups = [group.strip().lower() for group in groups]
        chosen = self.runner.select(names, groups)
        if DEEP in groups or any(self.settings.checks[name].deep for name in chosen):
            caller.require_operator("run deep checks")
        await self.runner.run(chosen)
        return self.ledger.verdict

    async def clear(self, words: tuple[str, ...], by: str, reason: str) -> list[Event]:
        def step(record: policy.Record, plan: policy.Plan, now: policy.Now) -> policy.Change:
            change = policy.clear(record, plan, now, words, by, reason)
            for event in change.events:
                if event.type is EventType.CLEARED and event.check in self.runner.lanes:
                    self.runner.lanes[event.check].check.notes.forget(event.subject)
            return change

        return await self.ledger.apply(step)

    def stop(self) -> None:
        self.runner.stop()
        self.host.close()
        self.store.close()
