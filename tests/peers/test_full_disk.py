"""The store on a real file system with no blocks, or no inodes, left."""

import errno
import itertools
import signal

import pytest
from agents import until


class Disk:
    def __init__(self, sandbox, folder, short_of):
        folder.mkdir()
        sandbox.tmpfs(folder, "size=1m,nr_inodes=64,mode=755")
        self._folder, self._filling = sandbox.path(folder), bytes(65536 if short_of == "blocks" else 0)

    def fill(self):
        with pytest.raises(OSError) as full:
            for n in itertools.count():
                (self._folder / f"filler-{n}").write_bytes(self._filling)
        assert full.value.errno == errno.ENOSPC

    def make_room(self):
        for filler in self._folder.glob("filler-*"):
            filler.unlink()


@pytest.fixture
def disk(request, agent, sandbox):
    agent.options["state_dir"] = agent.folder / "disk/state"
    return Disk(sandbox, agent.folder / "disk", getattr(request, "param", "blocks"))


def codes(agent):
    return {fault.code for fault in agent.verdict().faults}


def outgrow_the_store(agent):
    """SQLite needs no new block until its pages are full. Returns the codes of the faults that it took."""
    reported = set()
    while "store-unwritable" not in codes(agent):
        assert len(reported) < 100, "the agent never said that it can't write"
        reported.add(code := f"report-{len(reported)}")
        agent.client.report("x" * 200, code=code)
    return reported


def assert_it_catches_up(agent, sandbox, disk, faults):
    assert codes(agent) == {*faults, "store-unwritable"}
    assert agent.cli("gate").returncode == 1
    assert "cannot write" in agent.cli("status").stdout
    assert {event.code for event in agent.events("opened")} == faults
    disk.make_room()
    until(lambda: codes(agent) == faults, "the store to catch up, unasked")
    history = agent.events()
    assert [event.id for event in history] == list(range(history[0].id, history[-1].id + 1))
    agent.stop(signal.SIGKILL)
    agent.start(prefix=sandbox.prefix)
    assert codes(agent) == faults
    assert agent.events()[: len(history)] == history


def test_the_disk_fills_while_the_agent_runs(agent, sandbox, disk):
    probe = agent.switch()
    agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    disk.fill()
    reported = outgrow_the_store(agent)
    probe.fail()
    agent.client.run()
    assert_it_catches_up(agent, sandbox, disk, {"early", "script-failed", *reported})


@pytest.mark.parametrize("disk", ["blocks", "inodes"], indirect=True)
def test_the_disk_is_full_at_the_first_start(agent, sandbox, disk):
    disk.fill()
    probe = agent.switch()
    agent.start(prefix=sandbox.prefix)
    assert (agent.verdict().state, codes(agent)) == ("degraded", {"store-unwritable"})
    assert agent.cli("gate").returncode == 0
    probe.fail()
    agent.client.run()
    agent.client.report("while it was full", code="late")
    assert_it_catches_up(agent, sandbox, disk, {"script-failed", "late"})


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_the_disk_is_full_at_a_start_with_a_stored_fault(agent, sandbox, disk, how):
    agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    agent.stop(how)
    disk.fill()
    agent.start(prefix=sandbox.prefix)
    assert "early" in codes(agent)
    assert_it_catches_up(agent, sandbox, disk, {"early", *outgrow_the_store(agent)})


def test_a_failed_write_does_not_harm_what_was_stored(agent, sandbox, disk):
    agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    disk.fill()
    reported = outgrow_the_store(agent)
    agent.stop(signal.SIGKILL)
    stored = codes(agent.start(prefix=sandbox.prefix)) - {"store-unwritable"}
    assert stored == {"early", *reported} - {f"report-{len(reported) - 1}"}
