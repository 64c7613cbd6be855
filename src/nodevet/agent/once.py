"""A verdict with no agent: the same runner and policy, with nothing stored and nothing waited out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent import mirror
from nodevet.agent.comparer import Comparer
from nodevet.agent.ledger import Ledger
from nodevet.agent.measurements import Measurements
from nodevet.agent.overdue import overdue_checks
from nodevet.agent.runner import CheckPool, select_tests
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.agent.snapshot import Snapshot
from nodevet.agent.store import peek
from nodevet.checks import Check
from nodevet.config import Duration
from nodevet.errors import NoAnswer, StoreError
from nodevet.host import Host, allocation
from nodevet.host.subject_locks import SubjectLocks
from nodevet.host.workload import Workload
from nodevet.model import DEEP, ActiveTestProgress, ActiveTestReport, Spell, Verdict
from nodevet.policy.blame import find_moments
from nodevet.runtime.threads import in_thread


class RoundResult(NamedTuple):
    """What one round of the quick checks has found."""

    verdict: Verdict
    overdue: list[str]  # the checks that gave no result in time
    moments: tuple[Spell, ...]  # of errors that end a job and leave the node in


async def check_once(
    options: AgentOptions,
    checks: Mapping[str, Check],
    finished: Callable[[str], object] = lambda name: None,
    locks: SubjectLocks | None = None,
    tested: Callable[[ActiveTestReport], object] = lambda report: None,
) -> Verdict:
    """Runs these checks to their end. Pass the same `locks` each time, so that stuck children can't pile up."""
    plan = policy.Plan(options.node, checks, options.mode, confined=allocation.confined())
    async with _without_agent(options, plan, checks, Snapshot(), locks) as (pool, ledger, host):
        await _run_quick(pool, ledger, None, finished)
        if any(check.deep for check in checks.values()):
            tested(await _run_tests(pool, ledger, host, Workload()))
    return policy.verdict(replace(ledger.record, pending=False), plan)


async def run_tests_once(
    settings: Settings,
    names: Collection[str] = (),
    *,
    brief: bool = False,
    seconds: float = 0,
    on_progress: Callable[[ActiveTestProgress], object] = lambda progress: None,
) -> ActiveTestReport:
    """Runs these tests, or all, on the devices that this process may use. It opens no fault in any agent."""
    checks = {name: settings.checks[name] for name in select_tests(settings.checks, names)}
    plan = replace(settings.plan, checks=checks)
    async with _without_agent(settings.agent, plan, checks, Snapshot(), None) as (pool, ledger, host):
        return await _run_tests(pool, ledger, host, Workload(brief=brief), seconds, on_progress)


async def check_on_top_of(
    stored: Snapshot, settings: Settings, within: float, locks: SubjectLocks | None = None
) -> RoundResult:
    """Runs the quick checks for up to `within` seconds."""
    began = datetime.now(UTC)
    async with _without_agent(settings.agent, settings.plan, settings.checks, stored, locks) as (pool, ledger, _):
        overdue = await _run_quick(pool, ledger, within)
    # A line with no date is taken to be of the moment when it is read, which would be in every later job too.
    dated = (spell for spell in find_moments(ledger.record, ledger.plan) if spell.since < began)
    return RoundResult(ledger.verdict, overdue, tuple(dated))


async def read_stored(options: AgentOptions, within: float) -> Snapshot:
    """What an agent has stored, or else mirrored. Raises `NoAnswer` if that can't be read in time."""
    try:
        async with asyncio.timeout(within):
            return await in_thread(partial(_read_stored, options))
    except (OSError, ValueError, StoreError) as error:
        raise NoAnswer(f"cannot read the agent's stored faults: {str(error) or 'no answer'}") from None


def _read_stored(options: AgentOptions) -> Snapshot:
    snapshot = peek(options.state_dir)
    if not snapshot.record.boot_id and options.mirror:
        copy = mirror.read(mirror.mirror_path(options.mirror, options.node), options.node)
        return Snapshot(copy.record) if copy else snapshot
    return snapshot


@contextlib.asynccontextmanager
async def _without_agent(
    options: AgentOptions, plan: policy.Plan, checks: Mapping[str, Check], start: Snapshot, locks: SubjectLocks | None
) -> AsyncIterator[tuple[CheckPool, Ledger, Host]]:
    for check in checks.values():
        check.fail_for = Duration(0)
    host = Host(options.root, driver_root=options.driver_root, locks=locks)
    ledger = Ledger(replace(plan, waits=False), host, start=start)
    pool = CheckPool(host, ledger, Comparer(ledger, Measurements()))
    pool.configure(checks)
    try:
        await ledger.apply(policy.advance)
        yield pool, ledger, host
    finally:
        await pool.stop()
        host.close()


async def _run_quick(
    pool: CheckPool, ledger: Ledger, within: float | None, finished: Callable[[str], object] = lambda name: None
) -> list[str]:
    """Runs the quick checks, and returns those that are overdue."""

    async def follow(name: str, done: asyncio.Event) -> None:
        await done.wait()
        finished(name)

    began, runs = asyncio.get_running_loop().time(), pool.start(pool.select())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within):
            await asyncio.gather(*(follow(*run) for run in runs.items()))
            await pool.read_backlogs(runs)
    return overdue_checks(pool, ledger, runs, began)


async def _run_tests(
    pool: CheckPool,
    ledger: Ledger,
    host: Host,
    workload: Workload,
    seconds: float = 0,
    on_progress: Callable[[ActiveTestProgress], object] = lambda progress: None,
) -> ActiveTestReport:
    """Runs the deep checks. No hold can be taken, so it refuses if another process computes on our GPUs."""
    from nodevet.agent.testing.session import ActiveTestSession

    session = ActiveTestSession(pool, ledger, host, pool.select(groups=[DEEP]), workload, on_progress)
    # The other slices of a partitioned GPU are other jobs', and no test loads such a GPU.
    if busy := [gpu for gpu in await session.list_gpus() if gpu.pids and not gpu.partitioned]:
        await session.refuse(f"process {busy[0].pids[0]} is using {busy[0].subject}, and no test runs over a job")
    else:
        await session.run(seconds)
    return session.report.build()
