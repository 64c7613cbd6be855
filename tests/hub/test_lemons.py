import asyncio
import json
import os
from datetime import timedelta

from agents import until
from lemon_fleet import Month

from nodevet.agent.jobs import Jobs
from nodevet.agent.ledger import Ledger
from nodevet.api import gate
from nodevet.api.serving.callers import Caller
from nodevet.host import Host
from nodevet.policy import Plan


def failures(node, codes=("xid-79",) * 4, *, first=1, apart=24, **fields):
    """Hours ago. Each is followed by a repair."""
    for n, code in reversed(list(enumerate(codes))):
        time = node.now() - timedelta(hours=first + n * apart)
        opened = {"type": "opened", "severity": "critical", "check": "kernel", "code": code, "time": time}
        node.record(opened | fields, {"type": "action", "code": "repair", "time": time + timedelta(minutes=5)})


def jobs(node, user, failed, passed=0, days=5, **fields):
    for day in range(days):
        job = {"type": "job", "user": user, "time": node.now() - timedelta(days=day), **fields}
        node.record(*(job | {"status": status} for status in [1] * failed + [0] * passed))


def listed(hub):
    return {lemon.node: lemon.reasons for lemon in hub.client.lemons().lemons}


def test_only_a_nodes_own_faults_make_it_a_lemon(hub):
    hub.start()
    failures(hub.node("bad"), ["xid-79", "xid-119", "xid-48", "xid-79", "xid-79"])
    failures(hub.node("worsened"), ["worn"] * 4, type="changed", was="warning")
    innocent = {
        "shared": {"shared": True},
        "observed": {"observed": True},
        "silenced": {"silenced": True},
        "own-xids": {"type": "job_error", "severity": None},
        "still-out": {"type": "changed"},
        "long-ago": {"first": 28 * 24},
        "one-bad-hour": {"apart": 0.1},
    }
    for n, (name, fields) in enumerate(innocent.items()):
        failures(hub.node(name), [f"xid-{n}"] * 4, **fields)
    for name in ("crowd1", "crowd2", "crowd3"):
        failures(hub.node(name), ["misfire"] * 9)
    serviced = hub.node("serviced")
    hub.command("maintenance", hosts="serviced", seconds=600, wait=0)
    failures(serviced, ["unplugged"] * 9)

    lemons = listed(hub)
    assert list(lemons) == ["bad", "worsened"]
    assert lemons["bad"] == (
        "taken out 5 times (xid-79, xid-48, xid-119) where its peers average 0.4",
        "3 different Xids (48, 79, 119)",
        "reset or rebooted 5 times",
    )
    hub.command("forget", hosts="bad")
    assert list(listed(hub)) == ["worsened"]


def test_jobs_count_against_the_same_users_jobs_elsewhere(hub):
    hub.start()
    bad, hopeless, hermit, favourite, array, nfs, good = map(hub.node, ("bad", *"abcdef"))
    assert hub.cli("lemons").stderr == "no node stands out in the last 28 days\n"
    for user in ("uid 1", "uid 2"):
        jobs(bad, user, 4, 1)
        jobs(nfs, user, 5, culprit="shared")
        for node in (favourite, array, good):
            jobs(node, user, 0, 10)
    jobs(hopeless, "fails everywhere", 20)
    jobs(good, "fails everywhere", 2)
    jobs(hermit, "has one node", 20)
    jobs(favourite, "debugs there", 20)
    jobs(good, "debugs there", 0, 20)
    jobs(array, "uid 1", 30, days=1)

    assert list(until(lambda: listed(hub), timeout=90)) == ["bad"]  # a slow ranking is kept for up to a minute
    until(lambda: "against 5% " in hub.client.lemons().lemons[0].reasons[0], "the latest jobs to count", 90)
    assert list(listed(hub)) == ["bad"]
    assert hub.cli("lemons").stdout.endswith(
        "40 of 50 jobs failed (80%), against 5% of the same users' jobs elsewhere\n"
    )
    assert json.loads(hub.cli("lemons", "--json").stdout)["days"] == 28


def test_a_job_that_its_scheduler_ended_counts_only_if_the_node_was_at_fault(lite_hub):
    lite_hub.start()
    nodes = {culprit: lite_hub.node(culprit) for culprit in ("unknown", "shared", "job", "node")}
    good = lite_hub.node("good")
    for user in ("uid 1", "uid 2"):
        jobs(good, user, 0, 20)
        for culprit, node in nodes.items():
            ended = {"type": "job", "user": user, "culprit": culprit}
            node.record(*(ended | {"time": node.now() - timedelta(days=day)} for day in [*range(5)] * 4))
    assert list(until(lambda: listed(lite_hub))) == ["node"]


def test_an_agents_events_say_what_the_ranking_needs(lite_hub, agent):
    probe, server = agent.switch(), agent.switch("server", shared=True)
    lite_hub.start().enrol(agent).start()
    for outcome in ("warn", "fail"):
        probe.finds({"subject": "node", "outcome": outcome, "code": "worn", "message": "worn"})
        server.fail()
        gate.ask_first([str(agent.socket)], ["gate", "fresh"])
    for words in (["job=1"], ["job=2", "uid=1234"]):
        assert gate.ask_first([str(agent.socket)], ["job", "status=1", *words]).status == 0
    until(lambda: len(lite_hub.events("job")) == 2, "the outcomes")
    assert [event.user for event in lite_hub.events("job")] == [f"uid {os.geteuid()}", "uid 1234"]
    told = {(event.check, event.type, event.was, event.shared) for event in lite_hub.events("opened", "changed")}
    assert told == {
        ("server", "opened", None, True),
        ("probe", "opened", None, False),
        ("probe", "changed", "warning", False),
    }


def test_only_an_operator_may_speak_of_another_users_job():
    async def main():
        ledger = Ledger(Plan("n", {}), Host())
        for caller in (Caller("uid 7"), Caller("guest uid 0"), Caller("uid 0", operator=True)):
            await Jobs(ledger).record(caller, "1", 1, uid=9)
        return [event.user async for event in ledger.journal.read_between(0, float("inf")) if event.job]

    assert asyncio.run(main()) == ["uid 7", "uid 0", "uid 9"]


def test_a_job_that_its_guard_has_told_of_is_not_counted_again_by_the_epilog():
    async def main():
        jobs, epilog = Jobs(ledger := Ledger(Plan("n", {}), Host())), Caller("uid 0", operator=True)
        await jobs.record(Caller("uid 7"), "1", 1)
        await jobs.record(Caller("uid 8"), "2", 0)  # not this user's job
        for job, status in (("1", 75), ("2", 3), ("1", 4)):  # the last is job 1's next run
            await jobs.record(epilog, job, status, uid=7)
        return [(event.job, event.status) async for event in ledger.journal.read_between(0, float("inf")) if event.job]

    assert asyncio.run(main()) == [("1", 1), ("2", 0), ("2", 3), ("1", 4)]


def test_planted_lemons_are_found_in_a_simulated_month(tmp_path):
    """benchmarks/lemons.py has the figures. The score was tuned on other seeds."""
    planted, listed, found = Month(200, 600).score(tmp_path)
    assert found >= 0.75 * listed
    assert found >= 0.6 * planted
