import asyncio
import os

import pytest
from gpu.standin import COMPILER, StandIn, build
from machine import brief, make

from nodevet.checks.attempt import attempt
from nodevet.host import Host, allocation


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not COMPILER:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs a C compiler")
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_VISIBLE_DEVICES", "JOB_ID", "JOBID")):
            monkeypatch.delenv(name)


@pytest.fixture
def nvml(library, tmp_path, monkeypatch, outside_any_job):
    stand_in = StandIn(tmp_path / "nvml", library=library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in.folder))
    return stand_in


class Rig:
    """One `gpu` check on one event loop, so that its child lives from poll to poll."""

    def __init__(self, machine, runner):
        self.machine, self.wait = machine, runner.run
        self.host = Host(machine.root, lambda: machine.time)
        self.check = make("gpu")
        self.findings = []

    def restart(self, **options):
        """Only the notes survive."""
        self.wait(self.check.release())
        notes, self.check = self.check.notes, make("gpu", **options)
        notes.reset_counters()
        self.check.notes = notes

    def poll(self, after=30):
        """The findings that are neither a pass nor a skip."""
        self.machine.time += after
        self.findings = self.wait(attempt(self.check, self.host.new_round()))
        assert not any("check crashed" in finding.message for finding in self.findings), self.findings
        return brief(finding for finding in self.findings if finding.outcome not in ("pass", "skip"))

    def gpus(self, outcome="pass"):
        return [f.subject for f in self.findings if f.outcome == outcome and f.subject != "node"]

    def news(self):
        self.wait(asyncio.wait_for(self.check.watch(self.host), 20))


@pytest.fixture
def rig(machine, monkeypatch, outside_any_job):
    # As root, whoever runs the tests.
    monkeypatch.setattr(allocation, "confined", lambda: any(name.endswith("_VISIBLE_DEVICES") for name in os.environ))
    with asyncio.Runner() as runner:
        rig = Rig(machine, runner)
        yield rig

        async def close():
            await rig.check.release()
            rig.host.close()

        runner.run(close())
