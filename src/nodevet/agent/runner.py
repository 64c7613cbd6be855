"""Runs the checks: each by itself, on its timer or on request."""

import asyncio
import contextlib
import copy
import logging
import random
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from nodevet import policy
from nodevet.agent.comparer import Comparer, add_problems
from nodevet.agent.ledger import Ledger
from nodevet.checks.attempt import attempt, sanitize
from nodevet.checks.base import Check, StreamCheck, Watching
from nodevet.checks.notes import Notes
from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.model import DEEP, EVERY_QUICK, GROUPS, Finding

RETRY = 1.0  # seconds between the tries of a failing check
SPACING = 0.1  # the least between the starts of a check's runs, however many ask
EVENT_SPACING = 0.005  # likewise, for a check that data or events can start
STALL = 1.0  # seconds by which a timer is late when the agent has been stalled
CATCH_UP = 4.0  # seconds that an answer may wait for results which are behind
READ_BACKLOG = 20.0  # seconds for which a fresh run goes on reading a log; a storm may never end
RELEASE = 5.0  # seconds that a check gets to let go
log = logging.getLogger(__name__)


class CheckRunner:
    """Runs one check, one run at a time. All who ask before the next run begins share that run."""

    def __init__(self, name: str, check: Check, host: Host, ledger: Ledger, comparer: Comparer) -> None:
        self.name = name
        self.check = check
        self.suspended = False
        self.finished = 0.0  # when its latest run ended, by the loop's clock
        self.result_from = 0.0  # when that run began
        self.overdue = False  # an operator's gate has given up on the run that is under way
        self._host = host
        self._ledger = ledger
        self._comparer = comparer
        self._queued: tuple[asyncio.Event, Host] | None = None
        self._task: asyncio.Task[None] | None = None
        self._listener: asyncio.Task[None] | None = None  # waits for a stream's data, or for a polled check's events
        self._free_at = 0.0
        self._closing: asyncio.Task[None] | None = None
        self._recount: asyncio.TimerHandle | None = None

    @property
    def behind(self) -> bool:
        """Whether it reads a log that may hold something which the verdict doesn't show yet."""
        if isinstance(self.check, StreamCheck):
            return self.busy or self.check.has_unread()
        return self.busy and bool(self._listener) and "logs" in self.check.groups

    @property
    def has_backlog(self) -> bool:
        return isinstance(self.check, StreamCheck) and self.check.has_backlog() and not self.paused

    @property
    def busy(self) -> bool:
        return bool(self._task and not self._task.done())

    @property
    def paused(self) -> bool:
        maintenance = self._ledger.record.maintenance and not (self.check.runs_in_maintenance or self.check.deep)
        return self.suspended or bool(maintenance)

    def request(self, round: Host) -> asyncio.Event:
        """Asks for a run. The event is set when a run that began after this call has been judged.

        A test runs only under a hold, through `run`.
        """
        done = self._queued[0] if self._queued else asyncio.Event()
        if self.paused or self.check.deep:
            done.set()
            return done
        self._queued = done, round
        if not self.busy:
            self._task = asyncio.create_task(self._work())
        return done

    def release(self) -> asyncio.Task[None]:
        """Ends what is running, and has the check let go of what it holds."""
        tasks = [task for task in (self._task, self._listener) if task]
        for task in tasks:
            task.cancel()
        if self._queued:
            self._queued[0].set()
        if self._recount:
            self._recount.cancel()
        self._task = self._listener = self._queued = None
        self._closing = asyncio.create_task(_release_after(self.check, [*tasks, *filter(None, [self._closing])]))
        return self._closing

    def replace_check(self, check: Check) -> None:
        """Takes a new configuration. Whoever waits for a run of the old check gets one of the new."""
        if _listens(self.check):
            queued, self._queued = self._queued, None
            self.release()
            self._queued = queued
        self.check = check

    async def _work(self) -> None:
        loop, waited = asyncio.get_running_loop(), False
        if self._closing:
            await asyncio.shield(self._closing)
        while self._queued:
            if (pause := self._free_at - loop.time()) > 0:
                await asyncio.sleep(pause)
            if isinstance(self.check, StreamCheck) and self._listener and self._listener.cancel():
                await asyncio.wait([self._listener])  # a stream has one reader at a time
            (done, round), self._queued = self._queued, None
            self._free_at = loop.time() + min(EVENT_SPACING if _listens(self.check) else SPACING, self.check.every)
            try:
                began = loop.time()
                await self._run(round.new_round() if waited else round)
                self.result_from, self.finished = began, loop.time()
            finally:
                self.overdue = False
                done.set()
            waited = True
            if _listens(self.check) and (not self._listener or self._listener.done()):
                self._start_listener()

    def _start_listener(self) -> None:
        if isinstance(self.check, StreamCheck):
            self._listener = asyncio.create_task(self._run_on_data(self.check))
        elif isinstance(self.check, Watching):
            self._listener = asyncio.create_task(self._run_on_events(self.check))

    async def _run_on_data(self, stream: StreamCheck) -> None:
        try:
            await stream.wait_for_data()
        except Exception:
            log.debug("%s cannot wait for data; its timer goes on", self.name, exc_info=True)
        else:
            self.request(self._host.new_round())

    async def _run_on_events(self, check: Watching) -> None:
        while True:
            try:
                await check.watch(self._host)
                findings = [*map(sanitize, check.heard(self._host))] if hasattr(check, "heard") else []
            except Exception:
                log.debug("%s cannot watch; its timer goes on", self.name, exc_info=True)
                return
            if findings:
                await self._ledger.apply(partial(policy.observe_occurrences, check=self.name, findings=findings))
            await self.request(self._host.new_round()).wait()

    async def run(self, round: Host, standing: Sequence[Finding] = ()) -> list[Finding]:
        """Tries the check until its findings count, and hands them to the policy. No pass undoes those `standing`."""
        ledger, check, findings = self._ledger, self.check, list[Finding]()
        for tries in range(self.check.fail_after):
            if tries:
                await asyncio.sleep(RETRY)
                round = round.new_round()
            began, round.reset_wanted = round.clock(), policy.reset_wanted(ledger.record, ledger.plan)
            muted = ledger.plan.observes(self.name) or any(s.check == self.name for s in ledger.record.all_silences)
            round.may_act = self._host.may_act and not muted
            with ledger.running_check():
                findings = await attempt(check, round)
            if any(each.measurements for each in findings) or self._comparer.measurements.of_check(self.name).latest:
                findings = await self._comparer.judge(check, round, findings, partial(_attempt_afresh, check, round))
            findings = add_problems(findings, standing) if standing else findings
            await ledger.apply(
                partial(
                    policy.observe,
                    report=policy.CheckReport(self.name, findings, round.clock() - began, round.workload.gpus),
                )
            )
            if not policy.wants_retry(ledger.record, ledger.plan, self.name):
                break
        return findings

    async def _run(self, round: Host) -> None:
        await self.run(round)
        ledger = self._ledger
        if self._recount:
            self._recount.cancel()
        # A quiet log starts no run, so a timer does when one of its failures has lasted long enough.
        if (due := policy.next_due(ledger.record, ledger.plan, self.name)) is not None:
            self._recount = asyncio.get_running_loop().call_later(
                due - round.clock(), lambda: self.request(self._host.new_round())
            )


async def _attempt_afresh(check: Check, round: Host) -> list[Finding]:
    return await attempt(check, round.new_round())


def _listens(check: Check) -> bool:
    return isinstance(check, StreamCheck) or hasattr(check, "watch")  # quicker than asking the protocol


async def _release_after(check: Check, tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)
    try:
        async with asyncio.timeout(RELEASE):
            await check.release()
    except Exception:
        log.debug("a %s check did not let go", check.kind, exc_info=True)


class CheckPool:
    """The runners of all the node's checks, and their timers."""

    def __init__(self, host: Host, ledger: Ledger, comparer: Comparer) -> None:
        self.comparer = comparer
        self.runners: dict[str, CheckRunner] = {}
        self._host = host
        self._ledger = ledger
        self._timers: dict[float, asyncio.Task[None]] = {}
        self._refreshing: tuple[float, list[asyncio.Event]] = 0.0, []  # until when those runs are waited for

    def configure(self, checks: Mapping[str, Check]) -> list[str]:
        """Takes a new set of checks, and returns the names of those that are new or changed."""
        old, self.runners = self.runners, {}
        changed = [name for name, check in checks.items() if name not in old or not check.same_as(old[name].check)]
        notes = self._ledger.notes = _carry_notes_over(checks, self._ledger)
        for name, check in checks.items():
            runner = self.runners[name] = (
                old.pop(name) if name in old else CheckRunner(name, check, self._host, self._ledger, self.comparer)
            )
            if name in changed and runner.check is not check:
                runner.replace_check(check)
            runner.check.identity = name
            runner.check.notes = notes.setdefault(f"{name} {check.kind}", Notes())
        running = [runner.check for runner in self.runners.values()]
        for check in running:
            check.neighbours = running
        for runner in old.values():
            runner.release()
        self.comparer.measurements.show_only(checks)
        return changed

    def select(self, names: Iterable[str] = (), groups: Iterable[str] = ()) -> list[str]:
        return select({name: runner.check for name, runner in self.runners.items()}, names, groups)

    def start(self, names: Iterable[str]) -> dict[str, asyncio.Event]:
        """Asks for a fresh run of each check. Between them, they read each source once."""
        round = self._host.new_round()
        return {name: self.runners[name].request(round) for name in names}

    async def run(self, names: Iterable[str]) -> None:
        """Waits for a fresh run of each check. If a reload cuts one short, it waits for a run of the new check."""
        asked_at, waiting = asyncio.get_running_loop().time(), list(names)
        while waiting:
            for done in self.start(waiting).values():
                await done.wait()
            runners = (self.runners[name] for name in waiting if name in self.runners)
            waiting = [each.name for each in runners if each.busy and not each.paused and each.result_from < asked_at]
            waiting = [name for name in waiting if not self.runners[name].check.deep]

    async def read_backlogs(self, names: Collection[str], enough: Callable[[], bool] = lambda: False) -> None:
        """Runs those of the checks again that stopped before their log's end. A fault's line may follow a storm."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(READ_BACKLOG):
                while behind := [name for name, runner in self.runners.items() if name in names and runner.has_backlog]:
                    if enough():
                        return
                    await self.run(behind)

    def start_idle(self, names: Iterable[str]) -> None:
        """Starts those of the checks that are not running already."""
        self.start([name for name in names if name in self.runners and not self.runners[name].busy])

    def refresh(self, names: Iterable[str] | None = None) -> None:
        """Runs checks whose results are out of date, by default every quick one. `catch_up` waits for them."""
        if runs := list(self.start(self.select() if names is None else names).values()):
            earlier = [done for done in self._refreshing[1] if not done.is_set()]
            self._refreshing = asyncio.get_running_loop().time() + CATCH_UP, [*{*earlier, *runs}]

    async def catch_up(self, enough: Callable[[], bool] = lambda: False) -> None:
        """Waits, briefly, until the verdict shows what happened while the agent was away, and what the logs hold."""
        deadline, runs = self._refreshing
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP):
                behind = [name for name, runner in self.runners.items() if runner.behind]
                while behind:
                    await self.run(behind)
                    behind = [name for name, runner in self.runners.items() if runner.has_backlog]
                    if enough():  # a storm can go on for long
                        break
        with contextlib.suppress(TimeoutError):
            for done in (done for done in runs if not done.is_set()):
                async with asyncio.timeout_at(deadline):
                    await done.wait()

    @contextlib.asynccontextmanager
    async def suspend_group(self, group: str) -> AsyncIterator[None]:
        """Keeps a group's checks from running during the block. They have let go before it begins."""
        runners = [
            runner for runner in self.runners.values() if group in runner.check.groups or runner.check.kind == group
        ]
        try:
            for runner in runners:
                runner.suspended = True
            await asyncio.gather(*(runner.release() for runner in runners))
            yield
        finally:
            for runner in runners:
                runner.suspended = False

    def set_timers(self) -> None:
        """Starts one timer for each interval, so that an idle node is woken once a round."""
        wanted: set[float] = {runner.check.every for runner in self.runners.values() if not runner.check.deep}
        for every in self._timers.keys() - wanted:
            self._timers.pop(every).cancel()
        for every in wanted - self._timers.keys():
            self._timers[every] = asyncio.create_task(self._tick(every))

    async def _tick(self, every: float) -> None:
        loop, pause = asyncio.get_running_loop(), every * random.uniform(0.1, 1)  # nodes don't probe in step
        while True:
            due = loop.time() + pause
            await asyncio.sleep(pause)
            if loop.time() - due > STALL:
                self.refresh()
            self.start_idle(
                name for name, runner in self.runners.items() if runner.check.every == every and not runner.check.deep
            )
            pause = every

    async def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        await asyncio.gather(*(runner.release() for runner in self.runners.values()))


def _carry_notes_over(checks: Mapping[str, Check], ledger: Ledger) -> dict[str, Notes]:
    """The checks' notes under a new configuration. They follow a renamed check, and outlast a removed one."""
    record, (renamed, copied) = ledger.record, policy.match_checks(ledger.record, ledger.plan)
    known = {*checks, *record.checks, *record.removed_checks} - renamed.keys()
    notes = {name: each for name, each in ledger.notes.items() if " " not in name or name.partition(" ")[0] in known}
    for name, other in (*((name, former) for former, name in renamed.items()), *copied.items()):
        if theirs := ledger.notes.get(f"{other} {checks[name].kind}"):
            notes[f"{name} {checks[name].kind}"] = copy.deepcopy(theirs)
    return notes


def known_groups(checks: Mapping[str, Check]) -> set[str]:
    return {*GROUPS, *(group for check in checks.values() for group in check.groups)}


def select_tests(checks: Mapping[str, Check], names: Iterable[str] = ()) -> list[str]:
    """The names of the tests that were asked for; by default, all."""
    chosen = select(checks, names := list(names), () if names else [DEEP])
    for quick in (name for name in chosen if not checks[name].deep):
        raise BadInput(f'{quick} is a quick check and no test; a test has `groups = ["deep"]`')
    return chosen


def select(checks: Mapping[str, Check], names: Iterable[str] = (), groups: Iterable[str] = ()) -> list[str]:
    """The names of the checks that were asked for; by default, all quick ones.

    A deep check is chosen only by its name, or by the group `deep`.
    """
    named, asked = set(names), {group.strip().lower() for group in groups}
    for unknown in named - checks.keys():
        raise BadInput(f"no check is named {unknown[:64]!r}; {suggest(unknown[:64], checks)}")
    for unknown in asked - known_groups(checks):
        raise BadInput(f"no group is named {unknown[:64]!r}; {suggest(unknown[:64], known_groups(checks))}")
    if DEEP in asked and not any(check.deep for check in checks.values()):
        raise BadInput('no check is in the group deep, so nothing can be tested; give one `groups = ["deep"]`')
    all_quick = not (named or asked) or not asked.isdisjoint(EVERY_QUICK)
    return [
        name
        for name, check in checks.items()
        if name in named or (DEEP in asked if check.deep else all_quick or not asked.isdisjoint(check.groups))
    ]
