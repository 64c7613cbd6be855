"""A whole scheduler that knows only `AgentHandle`, in a real agent."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
from agents import Switch, nodevet, until
from msgspec.structs import replace

from nodevet.agent import settings
from nodevet.agent.core import Agent
from nodevet.agent.handle import AgentHandle

# Its queue is a folder: work starts while `closed` is absent, and `job` is there while a job runs.
TOY = """
    from pathlib import Path
    from msgspec import Struct
    from nodevet import policy
    from nodevet.agent.handle import Integration, Remark, RemarkLevel
    from nodevet.model import Granted, JobCount, Refused

    class ToyOptions(Struct, frozen=True):
        queue: Path

    class Toy:
        def __init__(self, handle, options):
            self.handle, self.queue = handle, options.queue

        async def reconcile(self):
            async for verdict in self.handle.verdicts():
                if (answer := policy.admit(verdict)) or self.handle.settings.observing:
                    (self.queue / "closed").unlink(missing_ok=True)
                elif not (self.queue / "closed").exists():
                    (self.queue / "closed").touch()
                    await self.handle.record_event("toy-closed", answer.reason)

        async def may_repair(self, attempt):
            return Refused("a job is running") if (self.queue / "job").exists() else Granted()

        async def count_jobs(self, *, changed):
            kept_out = (self.queue / "closed").exists()
            return JobCount.of(int((self.queue / "job").exists()), "toy jobs", kept_out=kept_out)

    async def examine(settings, options):
        return [Remark(RemarkLevel.OK, "toy", f"{settings.node} takes work from {options.queue}")]

    INTEGRATION = Integration(ToyOptions, Toy, examine)
"""
# In place of a folder in schedulers/, and a name in `wiring.SCHEDULERS`.
REGISTER = """
    from nodevet import schedulers
    from nodevet.cli import wiring
    schedulers.__path__.append({folder!r})
    wiring.TABLE_READERS["toy"] = wiring.TABLE_READERS["slurm"]
"""


@pytest.fixture
def queue(agent, tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/integration.py").write_text(textwrap.dedent(TOY))
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(REGISTER.format(folder=str(tmp_path))))
    agent.env["PYTHONPATH"] = str(tmp_path)
    agent.tables["toy"] = {"queue": agent.folder}
    return agent.folder


def test_it_follows_the_verdict_both_ways_and_doctor_asks_it(agent, queue):
    probe = agent.switch(every="0.1s")
    agent.start()
    until(lambda: not (queue / "closed").exists())
    probe.fail()
    until(lambda: "probe: it is broken" in [event.message for event in agent.events("toy-closed")])
    assert (queue / "closed").exists()
    probe.mend()
    until(lambda: not (queue / "closed").exists())
    assert f"gpu017 takes work from {queue}" in nodevet("doctor", "--config", agent.config, env=agent.env).stdout


def test_a_repair_waits_for_its_jobs(agent, queue):
    reset = Switch(agent.folder, "reset")
    agent.tables["repair"] = {"reset_command": [reset.script], "every": "0.1s"}
    agent.switch().finds({"outcome": "fail", "subject": "gpu:0000:3b:00", "remedy": "reset_gpu"})
    (queue / "job").touch()
    agent.start()
    until(lambda: agent.verdict().repair == "waiting: a job is running")
    assert reset.runs == 0
    (queue / "job").unlink()
    until(lambda: reset.runs)


def test_maintenance_shows_its_count_of_jobs(agent, queue):
    (queue / "job").touch()
    agent.start()
    assert "1 job still runs (counting toy jobs)" in agent.cli("maintenance", "--for", "1h").stdout
    (queue / "job").unlink()
    until(lambda: agent.verdict().jobs.count == 0)


def test_importing_the_handle_loads_no_part_of_the_agent():
    code = "import sys, nodevet.agent.handle; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    heavy = ("nodevet.agent.", "nodevet.checks", "grpclib", "google.protobuf", "sqlite3")
    assert [name for name in modules if name.startswith(heavy)] == ["nodevet.agent.handle"]


def test_clearing_a_fault_that_was_cleared_a_moment_ago_is_no_error(agent):
    """A scheduler decides on the published verdict, which lags by a write."""

    async def main():
        handle = AgentHandle(core := Agent(settings.load(agent.write())), "toy")
        await handle.open_fault("toy-lost", "its state was lost")
        assert handle.verdict.faults
        await asyncio.gather(core.clear(("toy-lost",), "root", ""), handle.clear_fault("toy-lost", "it was resumed"))
        assert not handle.verdict.faults
        await core.stop()

    asyncio.run(main())


def test_a_scheduler_that_a_reload_adds_gets_only_the_later_events(agent):
    async def main():
        core = Agent(settings.load(agent.write()))
        await core.ledger.record_event("earlier", "before the reload")
        await core.reconfigure(replace(core.settings, schedulers={"toy": None}))
        await core.ledger.record_event("later", "after the reload")
        codes = []
        async for event in AgentHandle(core, "toy").events():
            codes.append(event.code)
            if event.code == "later":
                break
        assert "earlier" not in codes
        await core.stop()

    asyncio.run(main())
