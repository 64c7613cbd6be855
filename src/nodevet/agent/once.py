"""A verdict with no agent: the same runner and policy, with nothing stored and nothing waited out."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent import mirror
from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import CheckPool
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.agent.snapshot import Snapshot
from nodevet.agent.store import peek
from nodevet.checks import Check
from nodevet.config import Duration
from nodevet.errors import NoAnswer, StoreError
from nodevet.host import Host, allocation
from nodevet.host.subject_locks import SubjectLocks
from nodevet.model import Verdict
from nodevet.runtime.threads import in_thread


async def check_once(
    options: AgentOptions,
    checks: Mapping[str, Check],
    finished: Callable[[str], object] = lambda name: None,
    turns: SubjectLocks | None = None,
) -> Verdict:
    """Whoever calls this again and again on one loop passes the same `turns`, so that stuck children can't pile up."""
    plan = policy.Plan(options.node, checks, options.mode, confined=allocation.confined())
    ledger = await _run(
        Host(options.root, driver_root=options.driver_root, turns=turns), plan, checks, Snapshot(), None, finished
    )
    return policy.verdict(replace(ledger.record, pending=False), plan)


async def check_in_place_of_agent(settings: Settings, within: float, *, with_store: bool = True) -> Verdict:
    """For when the agent is down: its stored faults, and a run of every quick check for up to `within` seconds."""
    options, deadline = settings.agent, asyncio.get_running_loop().time() + within
    try:
        async with asyncio.timeout(within / 2):
            stored = await in_thread(partial(_stored, options)) if with_store else Snapshot()
    except (OSError, ValueError, StoreError) as error:
        raise NoAnswer(f"cannot read the agent's stored faults: {str(error) or 'no answer'}") from None
    host = Host(options.root, driver_root=options.driver_root)
    return (await _run(host, settings.plan, settings.checks, stored, deadline)).verdict


def _stored(options: AgentOptions) -> Snapshot:
    snapshot = peek(options.state_dir)
    if not snapshot.record.boot_id and options.mirror:
        copy = mirror.read(mirror.mirror_path(options.mirror, options.node), options.node)
        return Snapshot(copy.record) if copy else snapshot
    return snapshot


async def _run(
    host: Host,
    plan: policy.Plan,
    checks: Mapping[str, Check],
    start: Snapshot,
    deadline: float | None,
    finished: Callable[[str], object] = lambda name: None,
) -> Ledger:
    for check in checks.values():
        check.fail_for = Duration(0)
    ledger = Ledger(replace(plan, waits=False), host, start=start)
    pool = CheckPool(host, ledger)
    pool.configure(checks)

    async def follow(name: str, done: asyncio.Event) -> None:
        await done.wait()
        finished(name)

    try:
        await ledger.apply(policy.advance)
        runs = pool.start(checks if deadline is None else pool.select())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await asyncio.gather(*(follow(*run) for run in runs.items()))
        return ledger
    finally:
        await pool.stop()
        host.close()
