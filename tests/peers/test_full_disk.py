"""The store on a real file system that has no blocks or no inodes left, or is read-only."""

import errno
import itertools
import os
import signal
import sys

import pytest
from agents import until

EXT4 = pytest.param("ext4", marks=pytest.mark.may_skip(not os.path.exists("/dev/loop-control")))
PEEK = "import pathlib, sys; from nodevet.agent.store import peek; print(peek(pathlib.Path(sys.argv[1])))"


class Disk:
    def __init__(self, sandbox, folder, kind):
        folder.mkdir()
        if kind == "ext4":
            if not os.path.exists("/dev/loop-control"):
                pytest.skip("needs loop devices")
            sandbox.output("mkfs.ext4", "-q", image := folder.with_name("image"), "16M")
            sandbox.output("mount", "--no-mtab", "-o", "loop", image, folder)
        else:
            sandbox.tmpfs(folder, "size=1m,nr_inodes=64,mode=755")
        self._sandbox, self._mount, self._folder = sandbox, folder, sandbox.path(folder)
        self._kind, self._numbers = kind, itertools.count()

    def fill(self):
        for size in [0] if self._kind == "inodes" else [65536, 1024]:
            with pytest.raises(OSError) as full:
                while True:
                    with (self._folder / f"filler-{next(self._numbers)}").open("wb", buffering=0) as file:
                        while size:
                            file.write(bytes(size))
            assert full.value.errno == errno.ENOSPC
            self._sandbox.output("sync", "--file-system", self._mount)  # ext4 then finds a few more blocks

    def make_room(self):
        for filler in self._folder.glob("filler-*"):
            filler.unlink()

    def remount(self, mode):
        self._sandbox.output("mount", "--no-mtab", "-o", f"remount,{mode}", self._mount)


@pytest.fixture
def disk(request, agent, sandbox):
    agent.state_dir = agent.options["state_dir"] = agent.folder / "disk/state"
    return Disk(sandbox, agent.folder / "disk", getattr(request, "param", "blocks"))


def codes(agent):
    return {fault.code for fault in agent.verdict().faults}


def trouble(agent):
    return "".join(fault.message for fault in agent.verdict().faults if fault.code == "store-unwritable")


def outgrow_the_store(agent, until_it_says="cannot write"):
    """SQLite needs no new block until its pages are full. Returns the codes of the faults that it took, in order."""
    reported = []
    while until_it_says not in trouble(agent):
        assert len(reported) < 250, "the agent never said that it can't write"
        reported.append(f"report-{len(reported)}")
        agent.client.report("x" * 390, code=reported[-1])
    return reported


def assert_it_catches_up(agent, sandbox, disk, faults, mend=Disk.make_room):
    assert codes(agent) == {*faults, "store-unwritable"}
    assert agent.cli("gate").returncode == 1
    assert "cannot write" in agent.cli("status").stdout
    assert {event.code for event in agent.events("opened")} == faults
    mend(disk)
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


@pytest.mark.parametrize("disk", ["blocks", EXT4], indirect=True)
def test_a_kill_while_the_disk_is_full_loses_nothing(agent, sandbox, disk):
    agent.start(prefix=sandbox.prefix)
    reported = set()
    for round in range(2):
        for n in range(30):
            disk.fill()  # whatever the store gives back is taken at once
            reported.add(code := f"report-{round}-{n}")
            agent.client.report("x" * 200, code=code)
        assert "the disk is full" in trouble(agent)
        history = agent.events()
        agent.stop(signal.SIGKILL)
        stored = sandbox.output(sys.executable, "-c", PEEK, agent.state_dir)
        assert [code for code in reported if repr(code) not in stored] == []
        agent.start(prefix=sandbox.prefix)
        assert codes(agent) - {"store-unwritable"} == reported
        assert agent.events()[: len(history)] == history


def test_the_end_of_the_reserve_is_told_and_does_not_harm_what_was_stored(agent, sandbox, disk):
    agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    disk.fill()
    reported = outgrow_the_store(agent, until_it_says="a restart would lose")
    agent.stop(signal.SIGKILL)
    assert codes(agent.start(prefix=sandbox.prefix)) - {"store-unwritable", reported[-1]} == {"early", *reported[:-1]}


@pytest.mark.parametrize("disk", ["blocks", "inodes"], indirect=True)
def test_a_first_start_that_could_store_nothing_is_no_loss(agent, sandbox, disk):
    disk.fill()
    agent.start(prefix=sandbox.prefix).stop(signal.SIGKILL)
    disk.make_room()
    assert codes(agent.start(prefix=sandbox.prefix)) == set()


@pytest.mark.parametrize("disk", ["blocks", EXT4], indirect=True)
@pytest.mark.parametrize("when", ["first start", "restart", "running"])
def test_the_disk_is_read_only(agent, sandbox, disk, when):
    if when != "first start":
        agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    if when == "restart":
        agent.stop(signal.SIGKILL)
    disk.remount("ro")
    if when != "running":
        agent.start(prefix=sandbox.prefix)
    agent.client.report("while it was read-only", code="late")
    faults = {"late"} if when == "first start" else {"early", "late"}
    assert_it_catches_up(agent, sandbox, disk, faults, mend=lambda disk: disk.remount("rw"))


def test_the_disk_turned_read_only_in_the_middle_of_a_write(agent, sandbox, disk):
    agent.start(prefix=sandbox.prefix).client.report("stored in time", code="early")
    agent.stop()
    script = """import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE state SET json = zeroblob(100000)")
os._exit(0)"""
    sandbox.output(sys.executable, "-c", script, agent.state_dir / "state.db")
    disk.remount("ro")
    agent.start(prefix=sandbox.prefix)
    assert_it_catches_up(agent, sandbox, disk, {"early"}, mend=lambda disk: disk.remount("rw"))


def test_a_corrupt_store_on_a_read_only_disk_is_reported(agent, sandbox, disk):
    agent.start(prefix=sandbox.prefix).stop()
    sandbox.path(agent.state_dir / "state.db").write_bytes(b"no database" * 99)
    disk.remount("ro")
    assert codes(agent.start(prefix=sandbox.prefix)) == {"store-corrupt", "store-unwritable"}
    disk.remount("rw")
    until(lambda: codes(agent) == {"store-corrupt"}, "the store to catch up")
    assert len([*sandbox.path(agent.state_dir).glob("state.db.corrupt-*Z")]) == 1
