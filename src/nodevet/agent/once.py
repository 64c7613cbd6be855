"""A verdict with no agent: the same runner and policy, with nothing stored and nothing waited out."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent import mirror
from nodevet.agent.ledger import Ledger
from nodevet.agent.overdue import overdue_checks
from nodevet.agent.runner import CheckPool
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.agent.snapshot import Snapshot
from nodevet.agent.store import peek
from nodevet.checks import Check
from nodevet.config import Duration
from nodevet.errors import NoAnswer, StoreError
from nodevet.host import Host, allocation
from nodevet.host.subject_locks import SubjectLocks
from nodevet.model import Spell, Verdict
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
) -> Verdict:
    """Runs these checks to their end. Pass the same `locks` each time, so that stuck children can't pile up."""
    plan = policy.Plan(options.node, checks, options.mode, confined=allocation.confined())
    ledger, _ = await _run(options, plan, checks, Snapshot(), None, locks, finished)
    return policy.verdict(replace(ledger.record, pending=False), plan)


async def check_on_top_of(
    stored: Snapshot, settings: Settings, within: float, locks: SubjectLocks | None = None
) -> RoundResult:
    """Runs the quick checks for up to `within` seconds."""
    began = datetime.now(UTC)
    if (maintenance := stored.record.maintenance) and maintenance.admits_jobs:
        # Only an agent follows the reservation. It may be over, and then a job must not pass unchecked.
        stored = replace(stored, record=replace(stored.record, maintenance=None))
    ledger, overdue = await _run(settings.agent, settings.plan, settings.checks, stored, within, locks)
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


async def _run(
    options: AgentOptions,
    plan: policy.Plan,
    checks: Mapping[str, Check],
    start: Snapshot,
    within: float | None,
    locks: SubjectLocks | None,
    finished: Callable[[str], object] = lambda name: None,
) -> tuple[Ledger, list[str]]:
    for check in checks.values():
        check.fail_for = Duration(0)
    host, began = Host(options.root, driver_root=options.driver_root, locks=locks), asyncio.get_running_loop().time()
    ledger = Ledger(replace(plan, waits=False), host, start=start)
    pool = CheckPool(host, ledger)
    pool.configure(checks)

    async def follow(name: str, done: asyncio.Event) -> None:
        await done.wait()
        finished(name)

    try:
        await ledger.apply(policy.advance)
        runs = pool.start(checks if within is None else pool.select())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within):
                await asyncio.gather(*(follow(*run) for run in runs.items()))
        return ledger, overdue_checks(pool, ledger, runs, began)
    finally:
        await pool.stop()
        host.close()
