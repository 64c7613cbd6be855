"""Kinds of other packages that start runs by themselves. Their timer is an hour."""

import pytest
from agents import until

PLUG_IN = """
import asyncio
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace
from nodevet.checks import Check, StreamCheck, failed, passed
from nodevet.model import Occurrence

async def appears(file):
    while not file.exists():
        await asyncio.sleep(0.01)

class Watches(Check, tag="watches"):
    file: Path

    async def run(self, host):
        return failed("node", "polled", "it is there") if self.file.exists() else passed("node")

    async def watch(self, host):
        await (asyncio.Event().wait() if self.notes.data else appears(self.file))
        self.notes.data["woken"] = True

class Hears(Watches, tag="hears"):
    def heard(self, host):
        return [replace(failed("node", "heard", "it came"), occurrence=Occurrence(datetime.now(UTC)))]

class Reads(StreamCheck, tag="reads"):
    file: Path
    wakes: bool = True

    async def run(self, host):
        assert not self.notes.data.get("waiting"), "two readers at once"
        self.notes.data["read"] = self.file.exists()
        return failed("node", "read", "it is there") if self.notes.data["read"] else passed("node")

    async def wait_for_data(self):
        self.notes.data["waiting"] = True
        try:
            await (appears(self.file) if self.wakes and not self.notes.data["read"] else asyncio.Event().wait())
        finally:
            self.notes.data["waiting"] = False

    def has_unread(self):
        return self.file.exists() and not self.notes.data.get("read")
"""


@pytest.fixture
def file(agent, tmp_path):
    (tmp_path / "site_checks.py").write_text(PLUG_IN)
    (info := tmp_path / "site_checks-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: site-checks\nVersion: 1.0\n")
    kinds = "".join(f"{name.lower()} = site_checks:{name}\n" for name in ("Watches", "Hears", "Reads"))
    (info / "entry_points.txt").write_text(f"[nodevet.checks]\n{kinds}")
    agent.env["PYTHONPATH"] = str(tmp_path)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("kind", "codes"), [("watches", {"polled"}), ("hears", {"polled", "heard"}), ("reads", {"read"})]
)
def test_it_runs_as_soon_as_it_has_something(agent, file, kind, codes):
    agent.check("site", kind, file=file)
    assert agent.start().client.run().state == "healthy"
    file.touch()
    until(lambda: {fault.code for fault in agent.verdict().faults} == codes, f"the faults {codes}")


def test_a_gate_waits_for_a_streams_unread_data(agent, file):
    agent.check("site", "reads", file=file, wakes=False)
    assert agent.start().cli("gate").returncode == 0
    file.touch()
    assert agent.cli("gate").returncode == 1
