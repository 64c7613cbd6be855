"""A verdict with no agent: the same runner and policy, with nothing stored and nothing waited out."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import Runner
from nodevet.agent.settings import AgentOptions
from nodevet.checks import Check
from nodevet.config import Duration
from nodevet.host import Host, allocation
from nodevet.model import Verdict


async def check_once(
    options: AgentOptions, checks: Mapping[str, Check], finished: Callable[[str], object] = lambda name: None
) -> Verdict:
    for check in checks.values():
        check.fail_for = Duration(0)
    host = Host(options.root, driver_root=options.driver_root)
    ledger = Ledger(policy.Plan(options.node, checks, options.mode, confined=allocation.confined()), host)
    runner = Runner(host, ledger)
    runner.configure(checks)

    async def follow(name: str, done: asyncio.Event) -> None:
        await done.wait()
        finished(name)

    try:
        await asyncio.gather(*(follow(*run) for run in runner.start(checks).items()))
        return policy.verdict(replace(ledger.record, pending=False), ledger.plan)
    finally:
        await runner.stop()
        host.close()
