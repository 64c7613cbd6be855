"""One node with its own GPUs, mount, disk and clock, and the levers that the injector has on it."""

import os
import shlex
import shutil
import struct
import subprocess
import time
from datetime import UTC, datetime, timedelta

from gpu.standin import StandIn

from campaign.node import program
from campaign.relay import Relay
from campaign.waiting import start, wait
from nodevet.errors import NodevetError

GPUS = 4
HISTORY = 2000  # events that an agent keeps: a few storms, in case the hub is away
ROOT_MOUNT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
# Stands before the real scontrol, since Slurm's log doesn't say who requeued a job.
SCONTROL = """#!/bin/sh
# The Epilog's requeue is of a job that has ended by itself.
[ "$1" != requeue ] || [ "$SLURM_SCRIPT_CONTEXT" ] || echo "$(/bin/date +%s.%N) {node} evict" >>{folder}/disruptions
exec {real} "$@"
"""
RESET = """#!/bin/sh
echo "$(date +%s.%N) {node} reset" >>{folder}/disruptions
touch {folder}/{node}/resetting
while [ -e {folder}/{node}/slow-reset ]; do sleep 0.1; done
"""
# It writes all the time, so a test that is killed leaves its times too.
TEST = """began=$(date +%s.%N)
say() {{ echo "$began $(date +%s.%N) {node} $1" >>{folder}/tests; }}
say running; sleep 0.3
while [ -e {folder}/{node}/slow-test ]; do say running; touch {folder}/{node}/testing; sleep 0.1; done
say passed
"""


class Rig:
    def __init__(self, site, node, release, stack):
        self.site, self.node, self.name, self.folder = site, node, node.name, node.folder
        self.old = release.old
        self.long_lived = False  # the soak needs its agent to live through the run
        self.stuck = False
        self.offset = self._furthest = self.earlier_events = 0
        node.client.timeout = 30
        self.broken = self.folder / "broken"  # jobs fail while this exists
        self.nvml = StandIn(self.folder / "driver/usr/lib64", GPUS, library=site.library)
        self.relay = Relay(self.folder / "hub.sock", site.hub.socket)
        self.noise = node.switch("noise", fail_after=2)
        self.log = node.machine.path("/var/log/kern.log")
        node.machine.write("/var/log/kern.log", "")
        (self.folder / "clock").write_bytes(bytes(8))
        self._mount(stack)
        self._configure()
        node.env = {"LD_PRELOAD": str(site.shim), "CAMPAIGN_CLOCK": str(self.folder / "clock")}
        node.env |= release.environment("agent")
        for name in ("hook", "guard"):
            words = (shlex.quote(f"{key}={value}") for key, value in release.environment(name).items())
            (self.folder / f"{name}.env").write_text(f"export {' '.join(words)}\n")

    def _mount(self, stack):
        scratch, export, state = self.node.machine.path("/scratch"), self.folder / "export", self.node.state_dir
        for folder in (scratch, export, state):
            folder.mkdir()
        subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", state], check=True)
        self.file_server = subprocess.Popen(["bindfs", "-f", export, scratch])
        wait(scratch.is_mount, "the mount")
        stack.callback(subprocess.run, ["umount", "--no-mtab", "--lazy", scratch, state])
        self.list_scratch("rw")

    def _configure(self):
        node, hang, names = self.node, self.site.setup.hang, {"node": self.name, "folder": self.folder.parent}
        (programs := self.folder / "bin").mkdir()
        program(programs / "scontrol", SCONTROL.format(real=shutil.which("scontrol"), **names))
        for name in ("sinfo", "squeue"):
            (programs / name).symlink_to(shutil.which(name))
        node.options |= {"driver_root": self.folder / "driver", "volatile_state": False, "history_events": HISTORY}
        node.checks["probe"] |= {"timeout": hang, "every": "1s"}
        node.check("scratch", "mount", path="/scratch", options=["rw"], every="1s", timeout=hang)
        node.check("gpu", "gpu", count=GPUS, every="1s")
        node.check("kernel", "kernel_log", path="/var/log/kern.log")
        node.tables["slurm"] |= {"evict": True, "max_requeues": 1000, "bin_dir": programs, "every": "3s"}
        node.tables["repair"] = {"every": "0.5s", "reset_command": [program(programs / "reset", RESET.format(**names))]}
        node.tables["fleet"] = {"endpoint": self.folder / "hub.sock", "heartbeat": "1s"}
        if not self.old:
            node.checks["probe"]["evict"] = True
            node.switch("burn", groups=["deep"], timeout="5m").does(TEST.format(**names))
            # Only this check may be capped, or it would depend on the other nodes whether a fault stops work.
            self.misfire = node.switch("misfire")
            for name in ("probe", "scratch", "kernel"):
                node.checks[name]["cap"] = False

    def note(self, what, **fields):
        self.site.record.add(what, self.name, **fields)

    def list_scratch(self, mode):
        """In the node's mount table, or with no mode, not."""
        line = f"2 1 0:50 / /scratch {mode} - fuse export {mode}\n" if mode else ""
        self.node.machine.write("/proc/self/mountinfo", ROOT_MOUNT + line)

    def kernel_says(self, *messages, tag="kernel"):
        stamp = self.time_in(0).isoformat()
        with self.log.open("a") as log:
            log.write("".join(f"{stamp} {self.name} {tag}: {message}\n" for message in messages))

    def xid(self, gpu, number, text):
        self.kernel_says(f"NVRM: Xid (PCI:{self.nvml.gpus[gpu]['address']}): {number}, {text}")
        self.nvml.xid(gpu, number)

    def time_in(self, hours):
        """By the node's clock."""
        return datetime.fromtimestamp(time.time() + self.offset, UTC) + timedelta(hours=hours)

    def move_clock(self, seconds):
        self.offset += seconds
        self._furthest = max(self._furthest, self.offset)
        with (self.folder / "clock").open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("q", self.offset), 0)

    def age(self):
        """Four days past the latest time that the node has seen, since it gets only two repairs in three days."""
        self.move_clock(self._furthest - self.offset + 4 * 86400)

    def run_check(self, name):
        return self.node.client.run([self.node.name_of(name)])

    def codes(self):
        """What the agent says is open, or None. It paces the injector, and can only count against the agent."""
        try:
            return {fault.code for fault in self.node.verdict().faults}
        except NodevetError:
            return None

    def describe(self):
        try:
            verdict = self.node.verdict()
            agent = f"has {self.codes()}, says {verdict.reason!r}, and says of repair {verdict.repair!r}"
        except NodevetError as error:
            agent = f"is away ({error})"
        shown = f"the agent {agent}; Slurm shows {self.node.flags} {self.node.reason!r}"
        if (status := self.file_server.poll()) is not None:  # its mount is then really dead, and nothing mends it
            return f"{shown}; the campaign's own file server has exited with status {status}"
        return shown

    def shows(self, *flags):
        return not self.site.view.of(self.name).flags.isdisjoint(flags)

    def is_out(self):
        return self.shows("drain", "down", "not_responding", "reboot_issued", "reboot_requested")

    def await_service(self):
        wait(lambda: not self.is_out(), "the node to be in service")

    def await_no_jobs(self):
        wait(lambda: not self.shows("mixed", "allocated", "completing"), "the node's jobs to end")

    def has_looked(self):
        """Returns after a whole look at Slurm by the agent, which shows in its mending of a feature."""
        features = f"{self.site.view.of(self.name).features},nodevet_gpu_stale".strip(",")
        # Both lists, as the agent may have changed them since, and Slurm refuses an active one that isn't available.
        self.node.update(f"availablefeatures={features}", f"activefeatures={features}")
        wait(lambda: "stale" not in self.site.view.of(self.name).features, "the agent to look")

    def restart(self, how):
        self.node.stop(how)
        start(self.node, settled=False)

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
        wait(lambda: not self.shows("reboot_issued"), "slurmd to register")
        self.note("up")
