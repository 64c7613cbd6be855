import asyncio

from nodevet.agent.callers import Caller
from nodevet.agent.jobs import BURST, Jobs
from nodevet.agent.ledger import Ledger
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
        return ledger.verdict, [event async for event in ledger.journal.between(0, float("inf")) if event.job]

    verdict, events = asyncio.run(main())
    assert verdict.state == "healthy"
    assert [event.by for event in events] == ["uid 1"] * BURST + ["uid 2"]
    assert events[0].job == "x"
