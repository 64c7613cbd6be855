"""Real FUSE mounts whose server stops or dies."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from agents import NEVER_STALLED, NODEVET, until
from peers.programs import program

TIMEOUT = 2
DEFAULT_TIMEOUT = 5
SLACK = 10  # for a busy machine; what waited for the mount would never end


class Fuse:
    """Shows `source` at `path`."""

    def __init__(self, sandbox, source, path, *options):
        self._sandbox, self.path = sandbox, path
        self._command = program("bindfs"), "-f", *options, source, path
        path.mkdir()
        self.mount()

    def mount(self):
        self.server = self._sandbox.start(*self._command)
        until(lambda: self._sandbox.is_mounted(self.path), "the mount")
        self._sandbox.output("stat", "--file-system", self.path)

    def freeze(self):
        self.server.send_signal(signal.SIGSTOP)
        until(lambda: state(self.server.pid) == "T", "the server to stop")

    def thaw(self):
        self.server.send_signal(signal.SIGCONT)


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def waits_for_fuse(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return re.search("request_wait_answer|fuse", Path(f"/proc/{pid}/wchan").read_text())


def faults(verdict):
    return {fault.check: fault.code for fault in verdict.faults}


def start(agent, sandbox):
    return agent.start(prefix=(*sandbox.prefix, *NEVER_STALLED))


def timed(call, *args):
    began = time.monotonic()
    return call(*args), time.monotonic() - began


@pytest.fixture
def new_fuse(agent, sandbox):
    """The sandbox kills the servers before the agent is stopped, which frees whatever is stuck."""
    (export := agent.folder / "export").mkdir()
    sandbox.tmpfs(export)  # a write probe would wait for a busy disk
    return lambda name, *options, source=export: Fuse(sandbox, source, agent.folder / name, *options)


@pytest.fixture(params=["unread", "taken"])
def scratch(request, new_fuse):
    """A mount that hangs when frozen.

    While the server has not read a request, the kernel lets its caller be killed. Once it has, the caller is stuck in
    D state, as on a dead NFS server. To get there, the server is kept running, and a mount under it is frozen.
    """
    cached = ("-o", "attr_timeout=3600,entry_timeout=3600")  # as on NFS, `stat` may answer though the server is gone
    if request.param == "unread":
        mount = new_fuse("scratch", *cached)
    else:
        below = new_fuse("below")
        mount = new_fuse("scratch", *cached, "--multithreaded", source=below.path)  # takes every request
        mount.freeze, mount.thaw = below.freeze, below.thaw
    mount.unkillable = request.param == "taken"
    return mount


@pytest.fixture
def watched(agent, sandbox, scratch, new_fuse):
    """A running agent that checks `scratch` among other things."""
    agent.check("scratch", "mount", path=scratch.path, timeout=f"{TIMEOUT}s")
    agent.check("home", "mount", path=new_fuse("home").path, write=True)
    agent.check("disk", "disk_space", path="/", min_free="1KiB", min_free_inodes=1)
    assert start(agent, sandbox).verdict().state == "healthy"
    return agent


def test_it_is_reported_in_time_and_clears_when_the_mount_returns(watched, scratch):
    scratch.freeze()
    verdict, seconds = timed(watched.client.run)
    assert (verdict.state, faults(verdict)) == ("unhealthy", {"scratch": "mount-hung"})
    assert seconds < DEFAULT_TIMEOUT
    assert {check.name: check.outcome for check in verdict.checks} == {
        "scratch": "fail",
        "home": "pass",
        "disk": "pass",
    }
    assert watched.cli("gate").returncode == 1
    scratch.thaw()
    until(lambda: watched.client.run().state == "healthy", "the fault to clear")
    assert [event.type for event in watched.events("mount-hung")] == ["opened", "cleared"]


def test_other_checks_and_the_api_do_not_wait_for_it(watched, scratch, sandbox):
    watched.checks["scratch"]["timeout"] = "10m"
    watched.reload()
    watched.client.run()
    scratch.freeze()
    waiting = sandbox.start(*NODEVET, "gate", "--fresh", "--endpoint", watched.socket)
    until(lambda: any(map(waits_for_fuse, watched.children())), "the probe to hang")
    for _ in range(3):
        verdict, seconds = timed(watched.client.run, ["home", "disk"])
        assert verdict.state == "healthy" and seconds < SLACK
    assert watched.cli("status").returncode == 0
    assert waiting.poll() is None
    scratch.thaw()
    assert waiting.wait(30) == 0


def test_children_do_not_pile_up(watched, scratch):
    scratch.freeze()
    watched.checks["scratch"]["timeout"] = "0.3s"
    watched.reload()
    until(lambda: faults(watched.client.run()))
    process = Path(f"/proc/{watched.process.pid}")

    def holds_little():
        threads, files = (len(os.listdir(process / part)) for part in ("task", "fd"))
        return len(watched.children()) <= 3 and threads <= 8 and files <= 30

    for _ in range(20):
        assert faults(watched.client.run()) == {"scratch": "mount-hung"}
        until(holds_little, "the children that were let go to end")
    until(lambda: [*map(state, watched.children())].count("D") == scratch.unkillable, "one stuck child at most")
    scratch.thaw()
    until(lambda: watched.client.run().state == "healthy" and len(watched.children()) == 1, "the children to go")


def test_the_agent_exits_on_sigterm_and_its_successor_starts(watched, scratch, sandbox):
    scratch.freeze()
    assert faults(watched.client.run())
    if scratch.unkillable:
        until(lambda: "D" in map(state, watched.children()), "a stuck child")
    children = watched.children()
    status, seconds = timed(watched.stop)
    assert status == 0 and seconds < SLACK
    # A stuck child that had kept the socket or a lock would now keep the next agent out.
    assert faults(start(watched, sandbox).verdict()) == {"scratch": "mount-hung"}
    scratch.thaw()
    until(lambda: set(map(state, children)) <= {None, "Z"}, "the old children to end")


@pytest.mark.parametrize("hangs_in", ["stat", "exec"])
def test_a_script_on_the_mount_fails_without_hanging_the_agent(agent, sandbox, scratch, hangs_in):
    (script := sandbox.path(agent.folder / "export/site.sh")).write_text("#!/bin/sh\n")
    script.chmod(0o755)
    agent.check("site", "script", command=[scratch.path / "site.sh"], timeout=f"{TIMEOUT}s")
    other = agent.switch("other")
    assert start(agent, sandbox).verdict().state == "healthy"
    if hangs_in == "exec":
        sandbox.output("stat", scratch.path, scratch.path / "site.sh")  # running it had emptied the cache
    scratch.freeze()
    for _ in range(2):
        verdict, seconds = timed(agent.client.run)
        assert faults(verdict) == {"site": "script-timeout"} and seconds < TIMEOUT + SLACK
    assert other.runs == 3
    until(lambda: len(agent.children()) <= 2, "the children that were let go to end")
    assert agent.reload().code == "reloaded"
    scratch.thaw()
    until(lambda: agent.client.run().state == "healthy", "the fault to clear")


def test_check_exits_in_time(agent, sandbox, scratch):
    agent.check("scratch", "mount", path=scratch.path, timeout=f"{TIMEOUT}s")
    command = *NEVER_STALLED, *NODEVET, "check", "--json", "--config", agent.write()
    _, usual = timed(sandbox.output, *command)
    scratch.freeze()
    done, seconds = timed(sandbox.run, *command)  # which also waits for its output to be closed
    assert done.returncode == 1 and seconds < usual + TIMEOUT + SLACK
    assert [fault["code"] for fault in json.loads(done.stdout)["faults"]] == ["mount-hung"]


def test_a_dead_server_is_stale_then_missing_then_mended(agent, sandbox, new_fuse):
    scratch = new_fuse("scratch")
    agent.check("scratch", "mount", path=scratch.path)
    assert start(agent, sandbox).verdict().state == "healthy"
    scratch.server.kill()
    scratch.server.wait()
    assert faults(agent.client.run()) == {"scratch": "mount-stale"}
    sandbox.output("umount", "--no-mtab", scratch.path)
    verdict = agent.client.run()
    assert verdict.state == "unhealthy" and "mount-missing" in {fault.code for fault in verdict.faults}
    scratch.mount()
    assert agent.client.run().state == "healthy"


NETWORK = "-o", "subtype=glusterfs"  # a network file system, to the default check


def test_a_mounts_own_check_rides_out_a_failover(agent, sandbox, new_fuse):
    scratch, home = new_fuse("scratch", *NETWORK), new_fuse("home", *NETWORK)
    agent.check("mounts", "mount", timeout=f"{TIMEOUT}s")
    agent.check("scratch", "mount", path=scratch.path, timeout=f"{TIMEOUT}s", fail_for="3m")
    assert start(agent, sandbox).verdict().state == "healthy"
    scratch.freeze()
    assert not agent.client.run().faults
    home.freeze()
    assert [(fault.check, fault.subject) for fault in agent.client.run().faults] == [("mounts", f"mount:{home.path}")]


def test_a_short_timeout_does_not_cut_a_long_one_short(agent, sandbox, scratch):
    agent.check("hasty", "mount", path=scratch.path, timeout="0.5s")
    agent.check("patient", "mount", path=scratch.path, timeout="10m")
    start(agent, sandbox)
    scratch.freeze()
    assert faults(agent.client.run(["hasty"])) == {"hasty": "mount-hung"}
    waiting = sandbox.start(*NODEVET, "gate", "--fresh", "--endpoint", agent.socket)
    for _ in range(8):  # each outlasts the time that a killed child gets to go
        assert faults(agent.client.run(["hasty"])) == {"hasty": "mount-hung"}
    scratch.thaw()
    waiting.wait(30)
    assert {event.check for event in agent.events("mount-hung")} == {"hasty"}


def test_one_dead_server_does_not_speak_for_another(agent, sandbox, new_fuse):
    """Both are stuck for good in threads of one killed child."""
    below = {name: new_fuse(f"below-{name}") for name in "abc"}
    for name, server in below.items():
        new_fuse(name, *NETWORK, "--multithreaded", source=server.path)
    agent.check("mounts", "mount", timeout=f"{TIMEOUT}s")
    start(agent, sandbox)
    for server in below.values():
        server.freeze()
    for left in ("abc", "ac", "a", ""):
        for name in below.keys() - set(left):
            below[name].thaw()
        until(lambda left=left: sorted(fault.subject[-1] for fault in agent.client.run().faults) == [*left])
        assert len(agent.children()) <= 4
