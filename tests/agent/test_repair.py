"""The repair loop with no scheduler, on a made-up host whose boots the test performs."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from agents import Switch, nodevet, until

from nodevet import policy
from nodevet.agent import settings
from nodevet.agent.core import Agent
from nodevet.agent.mirror import Mirror, forgets_at_boot
from nodevet.agent.repair import Repairer
from nodevet.agent.settings import AgentOptions
from nodevet.checks import failed

GPU = "gpu:0000:3b:00"


class Site:
    def __init__(self, agent, machine):
        self.agent, self.machine = agent, machine
        self.gpu, self.diag = agent.switch("gpu"), agent.switch("diag", groups=["deep"])
        self.idle, self.reset, self.reboot, self.hook = (
            Switch(agent.folder, n) for n in ("idle", "reset", "reboot", "hook")
        )
        machine.write("/proc/1/stat", "1 (init) S" + " 0" * 30)  # so that other tests' guards are not counted
        agent.options |= {"root": machine.root, "volatile_state": False}
        agent.tables["repair"] = {
            "idle_command": [self.idle.script],
            "reset_command": [self.reset.script, "{gpu}"],
            "reboot_command": [self.reboot.script],
            "before": [self.hook.script],
            "every": "0.1s",
        }

    def breaks(self, remedy, *, for_good=False):
        """A one-off error, as from a log, unless `for_good`."""
        self.gpu.finds({"outcome": "fail", "subject": GPU, "code": "bad", "remedy": remedy}, once=not for_good)
        assert self.agent.client.run().state == "unhealthy"

    def boots(self, *, wipe=False):
        self.agent.stop(signal.SIGKILL)
        if wipe:
            shutil.rmtree(self.agent.state_dir)
        self.machine.reboot(uptime=1000)
        self.agent.start()

    def says(self, words):
        until(lambda: words in self.agent.verdict().repair, f"repair to say {words!r}")

    def mirrors(self):
        if asyncio.run(forgets_at_boot(AgentOptions(state_dir=self.agent.folder))):
            pytest.skip("a mirror needs a disk, and the tests' folder is in memory")
        (shared := self.agent.folder / "shared").mkdir()
        self.agent.options |= {"mirror": shared / "{node}.json", "volatile_state": True}
        return shared


@pytest.fixture
def site(agent, machine):
    return Site(agent, machine)


def test_it_is_off_by_default_and_needs_to_know_when_the_node_is_idle(site, agent):
    del agent.tables["repair"]["idle_command"]
    assert "repair.idle_command" in nodevet("doctor", "--config", agent.write()).stderr
    del agent.tables["repair"]
    agent.start()
    site.breaks("reset_gpu")
    assert agent.client.run().repair == "" and not agent.events("repair")


def test_a_reset_waits_for_the_jobs_saves_evidence_and_is_followed_by_the_deep_group(site, agent):
    order = agent.folder / "order"
    site.idle.fail("job 7 is running")
    site.hook.does(f"echo hook $NODEVET_REMEDY $NODEVET_SUBJECT >> {order}")
    site.reset.does(f"echo reset $1 >> {order}")
    site.diag.does(f"echo diag >> {order}")
    agent.start()
    site.breaks("reset_gpu")
    site.says("waiting: job 7 is running")
    assert not order.exists()
    site.idle.mend()
    agent.becomes("healthy")
    assert order.read_text().splitlines() == [f"hook reset_gpu {GPU}", "reset 0000:3b:00.0", "diag"]


def test_a_reset_holds_only_its_gpu_and_waits_for_a_test(site, agent):
    testing, resetting = agent.folder / "testing", agent.folder / "resetting"
    for switch, flag in (site.diag, testing), (site.reset, resetting):
        switch.does(f"[ -e {flag}.done ] && exit; touch {flag}; until [ -e {flag}.done ]; do sleep 0.05; done")
    agent.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(agent.cli, "gate", "--group", "deep")
        until(testing.exists, "the test to begin")
        site.breaks("reset_gpu")
        site.says("waiting: a test holds the node")
        testing.with_suffix(".done").touch()
    until(resetting.exists, "the reset to begin")
    assert [(hold.kind, hold.subjects) for hold in agent.verdict().holds] == [("repair", (GPU,))]
    assert agent.cli("gate", "--gpus", "0000:5e:00").returncode == 0
    resetting.with_suffix(".done").touch()
    assert not agent.becomes("healthy").holds


def test_the_hold_of_a_reboot_that_never_comes_ends_with_its_fault(site, agent):
    agent.start()
    site.breaks("reboot")
    site.says("a reboot was asked for")
    assert [(hold.kind, hold.subjects) for hold in agent.verdict().holds] == [("repair", ())]
    agent.client.clear(all=True)
    assert not agent.becomes("healthy").holds


def test_resets_that_fail_lead_to_one_reboot_and_a_failed_deep_check_keeps_the_node_out(site, agent):
    site.reset.fail("Unable to reset GPU: Unknown Error")
    site.diag.fail("bandwidth is low")
    agent.start()
    site.breaks("reset_gpu")
    site.says("a reboot was asked for")
    assert "held for a repair until" in agent.cli("gate", "--gpus", "0000:5e:00").stderr
    agent.stop(signal.SIGKILL)
    agent.start(settled=False)
    site.says("a reboot was asked for")
    assert (site.reset.runs, site.reboot.runs) == (2, 1)
    site.boots()
    assert "the hold for a repair is over: the node has rebooted" in [each.message for each in agent.events()]
    until(lambda: "bandwidth is low" in agent.verdict().faults[0].recovery + agent.verdict().faults[-1].recovery)
    assert agent.verdict().state == "unhealthy" and site.diag.runs == 1


@pytest.mark.parametrize("diskless", [False, True])
def test_there_is_no_reboot_loop(site, agent, diskless):
    if diskless:
        site.mirrors()
    agent.start()
    site.breaks("reboot", for_good=True)
    for reboots in (1, 2):
        until(lambda: site.reboot.runs == reboots)  # noqa: B023
        site.boots(wipe=diskless)
    until(lambda: agent.verdict().faults[0].clears_on == "operator")
    site.boots(wipe=diskless)
    assert agent.client.run().faults[0].clears_on == "operator" and site.reboot.runs == 2


def test_a_diskless_node_returns_only_after_the_deep_group(site, agent):
    site.mirrors()
    agent.start()
    site.breaks("reboot")
    until(lambda: site.reboot.runs)
    site.boots(wipe=True)
    agent.becomes("healthy")
    assert site.diag.runs == 1


@pytest.mark.parametrize("mirror", [{}, {"mirror": "/dev/shm/nodevet-absent/{node}.json"}])
def test_with_volatile_state_and_no_lasting_mirror_it_never_reboots(site, agent, mirror):
    agent.options["volatile_state"] = True
    agent.start().stop()
    agent.options |= mirror
    agent.start()
    site.breaks("reboot")
    site.says("set agent.mirror")
    assert site.reboot.runs == 0


def test_a_mirror_that_cannot_be_written_holds_the_reboot_and_one_not_yet_read_holds_the_node(site, agent):
    shared = site.mirrors()
    away = shared.with_name("unmounted")
    agent.start().client.report("fan rattles", severity="warning")
    until((copy := shared / "gpu017.json").exists, "the mirror")
    until(lambda: b"fan rattles" in copy.read_bytes())
    shared.rename(away)
    site.breaks("reboot")
    site.says("cannot write")
    site.boots(wipe=True)
    assert [fault.code for fault in agent.verdict().faults] == ["mirror-unread"] and site.reboot.runs == 0
    away.rename(shared)
    assert agent.becomes("degraded").reason == "fan rattles"


def test_a_damaged_mirror_is_left_for_an_operator(site, agent):
    mirror = site.mirrors() / "gpu017.json"
    mirror.write_text("{")
    assert "damaged" in agent.start().verdict().reason and mirror.read_text() == "{"
    assert agent.client.clear("mirror-unread").verdict.state == "healthy"


def test_a_read_of_the_mirror_that_fails_late_does_not_undo_a_clear(site, agent):
    os.mkfifo(pipe := site.mirrors() / "gpu017.json")

    async def main():
        core = Agent(settings.load(agent.write()))
        mirror = Mirror(core.ledger, lambda: core.settings)
        for cleared in (False, True):
            reading = asyncio.create_task(mirror.restore())
            with await asyncio.to_thread(pipe.open, "w") as file:
                if cleared:
                    await core.clear(("mirror-unread",), "root", "it was empty")
                file.write("{")
            await reading
            assert [fault.code for fault in core.ledger.verdict.faults] == ([] if cleared else ["mirror-unread"])
        await core.stop()

    asyncio.run(main())


@pytest.mark.parametrize("hold", ["shared", "observe", "report", "maintenance"])
def test_what_never_causes_a_repair(site, agent, hold):
    agent.checks["gpu"] |= {"shared": {"shared": True}, "observe": {"mode": "observe"}}.get(hold, {})
    site.idle.fail()
    agent.start()
    site.gpu.finds({"outcome": "fail", "subject": GPU, "remedy": "reboot"})
    assert agent.client.run().faults
    if hold in ("report", "maintenance"):
        agent.cli(*{"report": ("report", "hands off"), "maintenance": ("maintenance", "--for", "1h")}[hold])
        site.says("none ")
    site.idle.mend()
    agent.client.run()
    assert site.reboot.runs == 0 and not agent.events("repair")
    assert hold in ("report", "maintenance") or site.idle.runs == 0


def test_a_hold_that_is_still_being_written_stops_a_repair(site, agent):
    site.gpu.finds({"outcome": "fail", "subject": GPU, "remedy": "reboot"})

    async def main():
        core = Agent(settings.load(agent.write()))
        await core.prepare()
        await core.pool.run(["gpu"])
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            repairing = group.create_task(Repairer(core, Mirror(core.ledger, lambda: core.settings), []).run())
            while "is under way" not in core.ledger.verdict.repair:
                await core.ledger.next_change().wait()
            await core.ledger.apply(partial(policy.report, finding=failed("node", "hold", "hands off"), by="a test"))
            while "hands off" not in core.ledger.verdict.repair:
                await core.ledger.next_change().wait()
            repairing.cancel()
        await core.stop()

    del agent.tables["repair"]["before"]
    asyncio.run(main())
    assert site.reboot.runs == 0
