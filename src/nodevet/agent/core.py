"""The agent itself: it runs the checks, keeps the ledger, and carries out what callers ask."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Collection, Iterable
from datetime import UTC, datetime
from functools import partial

from nodevet import __version__, policy
from nodevet.agent.comparer import AskPeers, Comparer
from nodevet.agent.holds import HoldKeeper
from nodevet.agent.jobs import Jobs
from nodevet.agent.ledger import Ledger
from nodevet.agent.measurements import Measurements
from nodevet.agent.runner import CheckPool
from nodevet.agent.settings import Settings
from nodevet.agent.store import Store
from nodevet.agent.tester import Tester
from nodevet.api.fleet import Disruption
from nodevet.api.serving.callers import Caller
from nodevet.checks.notes import Notes
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.model import DEEP, WITHDRAWN, Decision, Event, Finding, Granted, Refused, Subject, Verdict
from nodevet.model.text import counted
from nodevet.policy.outliers import OUTLIER
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.waiting import set_or_after

RECHECK_EVERY = 5.0  # seconds between runs of a check that keeps the node pending, and between tries of a full disk
FRESH_RUN_BURST = 20  # fresh runs that users may ask for before they are paced


class Agent:
    def __init__(self, settings: Settings) -> None:
        options = settings.agent
        self.settings = settings
        self.host = Host(options.root, driver_root=options.driver_root)
        self.host.may_act = True
        self.store = Store(options.state_dir, options.history_for, options.history_events)
        self.ledger = Ledger(settings.plan, self.host, self.store)
        # The last event that each scheduler has dealt with. The first checks may report before the schedulers run.
        self.event_cursors = dict.fromkeys(settings.schedulers, self.ledger.journal.published)
        self.jobs = Jobs(self.ledger)
        self.holds = HoldKeeper(self)
        self.measurements = Measurements(self.store)
        self.ask_peers: AskPeers | None = None  # through the hub
        self.pool = CheckPool(self.host, self.ledger, Comparer(self.ledger, self.measurements, lambda: self.ask_peers))
        self.tester = Tester(self)
        self.pool.configure(settings.checks)
        self.withholds_gpus = False  # a device plugin keeps faulty GPUs from new work, and the node goes on
        self.withdrawn = False  # it leaves the schedulers alone, until it is restarted
        self.ask_hub: Callable[[Disruption], Awaitable[Decision]] | None = None  # for a permit
        self.before_fresh_run: list[Callable[[], Awaitable[None]]] = []
        self._gpu_faults: set[str] = set()
        self._in_maintenance = False
        self._fresh_run_limit = TokenBucket(FRESH_RUN_BURST, 1)
        self._releasing: asyncio.Future[list[None]] | None = None

    async def prepare(self) -> None:
        """Makes the stored verdict fit to be served: the node may have rebooted since."""
        await self.ledger.apply(policy.resume)

    async def start(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGCONT, self.pool.refresh)
        self.pool.refresh()
        await self.ledger.record_event(
            "started", f"nodevet {__version__} started with {counted(len(self.settings.checks), 'check')}"
        )
        self.pool.set_timers()

    async def follow_record(self) -> None:
        """Starts the checks that the record calls for, and ends silences and maintenance on time, until cancelled."""
        ledger, loop = self.ledger, asyncio.get_running_loop()
        recheck_at = loop.time() + RECHECK_EVERY
        had_trouble = False
        while True:
            changed = ledger.next_change()
            if had_trouble and not ledger.trouble:  # no test may come soon to store what could not be written
                await self.measurements.save()
            had_trouble = bool(ledger.trouble)
            await self._follow_maintenance()
            self._start_due_checks()
            verdict = ledger.verdict
            ends = [each.until for each in (*verdict.silences, verdict.maintenance) if each]
            waits = [(end - datetime.now(UTC)).total_seconds() for end in ends]
            if verdict.waiting_for or ledger.trouble or policy.checks_due(ledger.record, ledger.plan):
                waits.append(recheck_at - loop.time())
            await set_or_after(changed, max(0.01, min(*waits, 60)) if waits else None)
            await ledger.apply(policy.advance)
            if loop.time() >= recheck_at:
                recheck_at = loop.time() + RECHECK_EVERY
                self.pool.start_idle(ledger.verdict.waiting_for)

    def _start_due_checks(self) -> None:
        record, runners = self.ledger.record, self.pool.runners
        self.pool.start_idle(policy.checks_due(record, self.ledger.plan))  # the quick ones
        self.pool.start_idle(name for name in self.ledger.verdict.waiting_for if name not in record.results)
        # A run right now sees the driver's recovery action before a quick reset undoes it, and releases the GPUs.
        gpu_faults = {name for name, tracked in record.faults.items() if Subject.is_gpu(tracked.subject)}
        wanted = policy.reset_wanted(record, self.ledger.plan)
        if gpu_faults - self._gpu_faults or wanted != self.host.reset_wanted:
            self.pool.start(name for name, runner in runners.items() if runner.check.kind == "gpu")
        self._gpu_faults = gpu_faults
        self.host.reset_wanted = wanted

    async def _follow_maintenance(self) -> None:
        if bool(self.ledger.record.maintenance) != self._in_maintenance:
            self._in_maintenance = not self._in_maintenance
            paused = [runner for runner in self.pool.runners.values() if runner.paused]
            for runner in paused:
                runner.check.notes.reset_counters()
            self._releasing = asyncio.gather(*(runner.release() for runner in paused))
        if self._releasing:
            await asyncio.shield(self._releasing)

    async def maintain(self, until: datetime, by: str, reason: str, *, admits_jobs: bool = False) -> list[Event]:
        """Starts or ends maintenance. It returns once the checks have released the GPUs."""
        events = await self.ledger.apply(
            partial(policy.maintain, until=until, by=by, reason=reason, admits_jobs=admits_jobs)
        )
        await self._follow_maintenance()
        return events

    async def withdraw(self) -> None:
        """Stops writing to the schedulers, so that nothing that `nodevet withdraw` removes is put back."""
        self.withdrawn = True
        await self.ledger.warn(WITHDRAWN, "withdrawn from the scheduler, until the agent is restarted")

    async def permit(self, action: Disruption) -> Decision:
        """Asks the hub whether work may be disrupted now. If no hub is configured, it always may."""
        if not self.settings.fleet:
            return Granted()
        answer = await self.ask_hub(action) if self.ask_hub else Refused("the hub has not been reached yet")
        return Refused(f"no permit: {answer.reason}") if isinstance(answer, Refused) else answer

    def notes(self, owner: str) -> Notes:
        """What a scheduler or the hub's link remembers. It is stored, and mirrored, at the next `ledger.apply`."""
        return self.ledger.notes.setdefault(owner, Notes())

    def labels(self) -> dict[str, str]:
        return {key: value for runner in self.pool.runners.values() for key, value in runner.check.labels().items()}

    def known_labels(self) -> dict[str, str] | None:
        """The labels, or None while the node is pending and no check has given any."""
        return self.labels() or (None if self.ledger.record.pending else {})

    async def reconfigure(self, settings: Settings) -> None:
        """Switches to these settings. `reloading` decides which of them may change."""
        added = settings.schedulers.keys() - self.settings.schedulers.keys()
        self.event_cursors |= dict.fromkeys(added, self.ledger.journal.published)
        self.settings = settings
        self.store.keep_for = settings.agent.history_for
        self.store.keep_events = settings.agent.history_events
        self.ledger.plan = settings.plan
        changed = self.pool.configure(settings.checks)
        self.pool.set_timers()
        quick = [name for name in changed if not settings.checks[name].deep]
        self.pool.start(quick)
        # A check that is back decides whether its old faults still hold, so a gate waits for it.
        faults = self.ledger.record.faults.values()
        retired = {check for tracked in faults for check, stored in tracked.findings.items() if stored.retired}
        self.pool.refresh(retired.intersection(quick))
        await self.ledger.apply(policy.advance)

    async def current_verdict(self, gpus: Collection[str] | None = None) -> Verdict:
        """The verdict, once overdue checks have reported. A refusal is safe at any age, so it ends the wait."""
        if policy.may_start(self.ledger.verdict, ()):
            await self.pool.catch_up(enough=lambda: not policy.may_start(self.ledger.verdict, gpus))
        await self.ledger.wait_for_cap()
        return self.ledger.verdict

    async def run_checks(
        self, caller: Caller, names: Iterable[str] = (), groups: Iterable[str] = (), within: float | None = None
    ) -> Verdict:
        """Runs checks now, and returns the verdict. It waits at most `within` seconds for them."""
        names, groups = list(names), [group.strip().lower() for group in groups]
        if DEEP in groups or any(self.settings.checks[name].deep for name in self.pool.select(names)):
            caller.require_operator("run deep checks")
        chosen = self.pool.select(names, groups)
        tests = [name for name in chosen if self.settings.checks[name].deep]
        deadline = None if within is None else asyncio.get_running_loop().time() + within
        await self.pace(caller)
        self.ledger.verify_store = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                for call in self.before_fresh_run.copy():
                    await call()
                await self.pool.run(name for name in chosen if name in self.pool.runners)
                await self.pool.read_backlogs(chosen, enough=lambda: not policy.may_start(self.ledger.verdict, ()))
                if tests:
                    await self.tester.run_for_gate(tests, caller)
                await self.current_verdict()
        await self.ledger.wait_for_cap()
        return self.ledger.verdict

    async def pace(self, caller: Caller) -> None:
        """Limits users to one fresh run a second between them, after a burst. A check may ask a licence server."""
        if caller.operator:
            return
        now = asyncio.get_running_loop().time()
        if self._fresh_run_limit.take(now, max_wait=1):
            await asyncio.sleep(1 - now % 1)  # all who wait wake together, and share the run

    async def clear(
        self, words: tuple[str, ...], by: str, reason: str, *, forget: bool = False, verify: bool = False
    ) -> list[Event]:
        """Clears the faults that match. Without `forget`, hardware that is still gone opens its fault again.

        With `verify`, they stay open until the checks and the tests have passed.
        """
        if verify and forget:
            raise BadInput("--verify says that it was mended, and --forget that it is gone; give one of them")
        if verify:
            for check, finding in _matching_findings(self.ledger.record, words):
                if self._is_quick(check):  # or the errors that it counted before the repair would fail it again
                    self.pool.runners[check].check.cleared(finding.subject, forget=False)
            return await self.ledger.apply(partial(policy.verify, words=words, by=by, reason=reason))
        chosen = _matching_findings(self.ledger.record, words)
        missing = {check for check, finding in chosen if finding.lost and self._is_quick(check)}
        if missing and not forget:  # it may have been put back a moment ago
            self.pool.refresh(missing)
            await self.pool.catch_up()
            if not _matching_findings(self.ledger.record, words):
                return []

        def step(record: policy.Record, plan: policy.Plan, now: policy.Now) -> policy.RecordChange:
            change = policy.clear(record, plan, now, words, by, reason, forget)
            # What a fault that stays open rests on, such as the links that a GPU once had, is not forgotten.
            left = _matching_findings(change.record, ())
            needed = {
                (check, finding.subject) for check, finding in left if finding.lost == forget and not finding.unusual
            }
            for check, finding in _matching_findings(record, words):
                if finding.code == OUTLIER:
                    self.measurements.clear(check, finding.subject, accept=forget)
                if check in runners and forget:
                    runners[check].check.notes.accept(finding.subject, finding.code)
                if check in runners and (check, finding.subject) not in needed and not finding.unusual:
                    runners[check].check.cleared(finding.subject, forget=forget)
            return change

        runners = self.pool.runners
        events = await self.ledger.apply(step)
        await self.measurements.save()
        again = {check for check, finding in chosen if finding.lost or finding.code == "gpu-lost"}
        self.pool.refresh(filter(self._is_quick, again))
        return events

    def _is_quick(self, check: str) -> bool:
        return check in self.pool.runners and not self.pool.runners[check].check.deep

    async def stop(self) -> None:
        await self.tester.stop()
        await self.pool.stop()
        await self.measurements.save()
        self.host.close()
        self.store.close()


def _matching_findings(record: policy.Record, words: tuple[str, ...]) -> list[tuple[str, Finding]]:
    """Each check's finding, for the stored faults that match the words."""
    chosen = (tracked for tracked in record.faults.values() if tracked.matches(words))
    return [(check, stored.finding) for tracked in chosen for check, stored in tracked.findings.items()]
