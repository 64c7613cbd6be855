import asyncio
import time

from floods import as_root, connections

from nodevet.agent import core
from nodevet.agent.jobs import BURST, Jobs
from nodevet.agent.ledger import Ledger
from nodevet.api.serving.callers import Caller
from nodevet.host import Host
from nodevet.model import Culprit
from nodevet.policy import Plan, advance


def test_what_a_user_reports_is_rationed_and_never_takes_the_node_out():
    async def main():
        ledger = Ledger(Plan("n", {}), Host())
        await ledger.apply(advance)
        jobs = Jobs(ledger)
        for user in ["uid 1"] * (3 * BURST) + ["uid 2"]:
            await jobs.record(Caller(user), "x\x1b[2J\n", 1, Culprit.NODE)
        return ledger.verdict, [event async for event in ledger.journal.read_between(0, float("inf")) if event.job]

    verdict, events = asyncio.run(main())
    assert verdict.state == "healthy"
    assert [event.by for event in events] == ["uid 1"] * BURST + ["uid 2"]
    assert events[0].job == "x"


@as_root
def test_blame_is_paced_for_other_users(agent):
    agent.start()
    with connections(agent) as connect:
        began = time.monotonic()
        for _ in range(core.FRESH_RUN_BURST + 4):
            assert connect(b"NODEVET/1 blame since=0\n").recv(999).startswith(b"0 ")
    assert time.monotonic() - began >= 2  # a slow machine can only add to it
