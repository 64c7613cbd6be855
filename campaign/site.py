"""The cluster under test: a real Slurm, a hub, and for each node an agent with its own GPUs, mount, disk and clock."""

import os
import shutil
import signal
import struct
import subprocess
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

from gpu.standin import COMPILER, StandIn, build
from hubs import Hub
from peers.slurm import Cluster

from campaign.relay import Relay
from nodevet.agent.journal import IN_MEMORY
from nodevet.errors import NodevetError
from nodevet.policy.spells import MAX_SPELLS

HERE = Path(__file__).parent
PATIENCE = 120  # seconds for anything that must happen
GPUS = 4
ROOT_MOUNT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
# Stands before the real scontrol, since Slurm's log doesn't say who requeued a job.
SCONTROL = """#!/bin/sh
# The Epilog's requeue is of a job that has ended by itself.
[ "$1" != requeue ] || [ "$SLURM_SCRIPT_CONTEXT" ] || echo "$(/bin/date +%s.%N) {node} evict" >>{folder}/disruptions
exec {real} "$@"
"""
PROLOG = 'echo "$(/bin/date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID prolog" >>{folder}/runs'
RESET = """#!/bin/sh
echo "$(date +%s.%N) {node} reset" >>{folder}/disruptions
touch {folder}/{node}/resetting
while [ -e {folder}/{node}/resetting ]; do sleep 0.1; done
"""
TEST = 'began=$(date +%s.%N); sleep 0.3; echo "$began $(date +%s.%N) {node}" >>{folder}/tests'


class Stuck(Exception):
    """Something that had to happen did not."""


def wait(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Stuck(f"waited {PATIENCE}s for {what}")
        time.sleep(0.2)


def start(owner, **options):
    """An agent or the hub, with more patience than the tests have."""
    try:
        owner.start(**options)
    except AssertionError:
        wait(owner._answers, "a start")


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


class Rig:
    """One node, and the levers that the injector has on it."""

    def __init__(self, site, node, stack):
        self.site, self.node, self.name, self.folder = site, node, node.name, node.folder
        self.offset = self._furthest = self.earlier_events = 0
        self.stuck, node.client.timeout = False, 30
        self.broken = self.folder / "broken"  # jobs fail while this exists
        self.nvml = StandIn(self.folder / "driver/usr/lib64", GPUS, library=site.library)
        self.relay = Relay(self.folder / "hub.sock", site.hub.socket)
        self.noise = node.switch("noise", fail_after=2)
        self.log = node.machine.path("/var/log/kern.log")
        node.machine.write("/var/log/kern.log", "")
        (self.folder / "clock").write_bytes(bytes(8))
        self._mount(stack)
        self._configure()

    def _mount(self, stack):
        scratch, export, state = self.node.machine.path("/scratch"), self.folder / "export", self.node.state_dir
        for folder in (scratch, export, state):
            folder.mkdir()
        subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", state], check=True)
        self.file_server = subprocess.Popen(["bindfs", "-f", export, scratch])
        wait(scratch.is_mount, "the mount")
        stack.callback(subprocess.run, ["umount", "--no-mtab", "--lazy", scratch, state])
        self.list_scratch("rw")

    def _configure(self):
        node, site, names = self.node, self.site, {"node": self.name, "folder": self.folder.parent}
        (programs := self.folder / "bin").mkdir()
        program(programs / "scontrol", SCONTROL.format(real=shutil.which("scontrol"), **names))
        for name in ("sinfo", "squeue"):
            (programs / name).symlink_to(shutil.which(name))
        node.options |= {"driver_root": self.folder / "driver", "volatile_state": False, "history_events": 200}
        node.checks["probe"] |= {"timeout": site.hang, "evict": True}
        node.check("scratch", "mount", path="/scratch", options=["rw"], every="0.5s", timeout=site.hang)
        node.check("gpu", "gpu", count=GPUS, every="0.5s")
        node.check("kernel", "kernel_log", path="/var/log/kern.log")
        node.switch("burn", groups=["deep"]).does(TEST.format(**names))
        node.tables["slurm"] |= {"evict": True, "max_requeues": 1000, "bin_dir": programs, "every": "2s"}
        node.tables["repair"] = {"every": "0.5s", "reset_command": [program(programs / "reset", RESET.format(**names))]}
        node.tables["fleet"] = {"endpoint": self.folder / "hub.sock", "heartbeat": "0.5s"}
        node.env = {"LD_PRELOAD": str(site.shim), "CAMPAIGN_CLOCK": str(self.folder / "clock")}
        if site.sabotage:
            node.env |= {"PYTHONPATH": str(HERE / "sabotage"), "CAMPAIGN_SABOTAGE": site.sabotage}

    def note(self, what, **fields):
        self.site.record.add(what, self.name, **fields)

    def list_scratch(self, mode):
        """In the node's mount table, or with no mode, not."""
        line = f"2 1 0:50 / /scratch {mode} - fuse export {mode}\n" if mode else ""
        self.node.machine.write("/proc/self/mountinfo", ROOT_MOUNT + line)

    def kernel_says(self, message, tag="kernel"):
        stamp = datetime.fromtimestamp(time.time() + self.offset, UTC).isoformat()
        with self.log.open("a") as log:
            log.write(f"{stamp} {self.name} {tag}: {message}\n")

    def xid(self, gpu, number, text):
        self.kernel_says(f"NVRM: Xid (PCI:{self.nvml.gpus[gpu]['address']}): {number}, {text}")
        self.nvml.xid(gpu, number)

    def move_clock(self, seconds):
        self.offset += seconds
        self._furthest = max(self._furthest, self.offset)
        with (self.folder / "clock").open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("q", self.offset), 0)

    def age(self):
        """Four days past the latest time that the node has seen, since it gets only two repairs in three days."""
        self.move_clock(self._furthest - self.offset + 4 * 86400)

    def codes(self):
        """What the agent says is open, or None. It paces the injector, and can only count against the agent."""
        try:
            return {fault.code for fault in self.node.verdict().faults}
        except NodevetError:
            return None

    def describe(self):
        try:
            agent = f"has {self.codes()}, and says of repair {self.node.verdict().repair!r}"
        except NodevetError as error:
            agent = f"is away ({error})"
        shown = f"the agent {agent}; Slurm shows {self.node.flags} {self.node.reason!r}"
        if (status := self.file_server.poll()) is not None:  # its mount is then really dead, and nothing mends it
            return f"{shown}; the campaign's own file server has exited with status {status}"
        return shown

    def wear_in(self):
        """Fills the agent's lists of ended faults and recent events, which would reach their limits only late."""
        for number in range(max(MAX_SPELLS, IN_MEMORY // 2)):
            self.node.client.report(f"a fault from before the run, about as long as the others: number {number}")
            self.node.client.clear("operator")
        wait(lambda: not self.is_out(), "the node to be in service")
        self.has_looked()
        self.earlier_events = self.node.events()[-1].id

    def is_out(self):
        return bool(self.node.flags & {"drain", "down", "not_responding", "reboot_issued", "reboot_requested"})

    def has_looked(self):
        """Returns after a whole look at Slurm by the agent, which shows in its mending of a feature."""
        features = f"{self.node.show('Features').replace('(null)', '')},nodevet_gpu_stale".strip(",")
        # Both lists, as the agent may have changed them since, and Slurm refuses an active one that isn't available.
        self.node.update(f"availablefeatures={features}", f"activefeatures={features}")
        wait(lambda: "stale" not in self.node.show("Features"), "the agent to look")

    def reboot(self, meanwhile=lambda: None):
        """Plays the machine, once Slurm has run the RebootProgram."""
        going_down = self.folder / "going-down"
        wait(going_down.exists, "a reboot")
        self.note("going-down", asked=going_down.stat().st_mtime)
        self.node.stop()
        meanwhile()
        self.node.machine.reboot()
        start(self.node, settled=False)
        going_down.unlink()
        wait(lambda: "reboot_issued" not in self.node.flags, "slurmd to register")
        self.note("up")


class Site:
    def __init__(self, stack, record, size, at_once, sabotage, hang):
        self.hang = hang  # after which a script or a mount counts as hung
        self.record, self.sabotage = record, sabotage
        self.cluster = cluster = Cluster(stack, size)
        self.library, self.shim = build(cluster.folder), cluster.folder / "clock.so"
        subprocess.run([COMPILER, "-shared", "-fPIC", "-o", self.shim, HERE / "clock.c", "-ldl"], check=True)
        (cluster.folder / "hub").mkdir()
        self.hub, self.hub_lock = Hub(cluster.folder / "hub"), threading.Lock()
        limits = {"at_once": at_once, "per_hour": 100_000, "incident_nodes": 100}
        start(self.hub, silent_after="6s", history_for="2m", **limits)
        # Before its folder is removed, as a hub writes a deleted database anew.
        stack.callback(self.hub.stop, signal.SIGKILL)
        self.rigs = [Rig(self, node, stack) for node in cluster.nodes]
        accounts = "JobCompType=jobcomp/filetxt", f"JobCompLoc={cluster.folder}/jobcomp"
        # A node that is resumed from `down` counts as not responding until a ping, at a third of SlurmdTimeout.
        # `slurmd -b` claims an uptime of 0, so by rounding its next registration can look like another reboot, which
        # takes the node down unless ReturnToService is 2.
        cluster.start(size, *accounts, "ResumeTimeout=600", "SlurmdTimeout=90", "ReturnToService=2")
        for rig in self.rigs:  # a drain for `starting` may still be on its way
            rig.has_looked()
            wait(lambda rig=rig: not rig.is_out(), "the node to be in service")
        first, rest = (prolog := next(cluster.folder.glob("hooks/*prolog"))).read_text().split("\n", 1)
        prolog.write_text(f"{first}\n{PROLOG.format(folder=cluster.folder)}\n{rest}")
