"""A real Slurm cluster in namespaces of its own, with an agent for each node."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

import pytest
from agents import NODEVET, Agent, nodevet, until
from machine import Machine

SANDBOX = Path(__file__).with_name("slurm-sandbox")
PEERS = Path(__file__).parents[2] / ".peers"
INSTALLED = "22.05"  # Debian 12's; the others are unpacked in .peers/slurm-RELEASE
RELEASES = os.environ.get("SLURM_RELEASES", f"{INSTALLED} 24.11").split()
# A requeued job waits out its credential, and then for a scheduling pass: minutes, by default.
HASTE = (
    "AuthInfo=cred_expire=5",
    "SchedulerParameters=nohold_on_prolog_fail,sched_interval=1,batch_sched_delay=0",
    "EpilogMsgTime=1",
)
REBOOT = """#!/bin/sh
here={folder}/$(/bin/hostname)
: >"$here/going-down"
while [ -e "$here/going-down" ]; do /bin/sleep 0.05; done
exec /run/slurm-sandbox/reboot
"""


class Node(Agent):
    def __init__(self, cluster, name):
        (folder := cluster.folder / name).mkdir()
        super().__init__(folder)
        self.cluster, self.name = cluster, name
        self.machine = Machine(folder / "root")
        self.options |= {"node": name, "root": self.machine.root}
        self.tables["slurm"] = {"every": "2s"}
        self.probe = self.switch(every="0.5s")

    def start(self, *, settled=True):
        return super().start(settled=settled, prefix=self.cluster.prefix)

    def show(self, field):
        return self.cluster.run("sinfo", "-h", "-N", "-n", self.name, "-O", f"{field}:").strip()

    @property
    def flags(self):
        return set(self.show("StateComplete").split("+"))

    @property
    def reason(self):
        return self.show("Reason")

    @property
    def uptime(self):
        """In seconds, as the controller sees it."""
        booted = re.search(r"BootTime=(\S+)", self.cluster.run("scontrol", "show", "node", self.name))[1]
        return time.time() - datetime.fromisoformat(booted).timestamp()

    def is_drained(self, reason):
        # From 23.11 the reason may be left over from an earlier drain.
        wanted = f"{self.name} to be drained with {reason!r}"
        until(lambda: self.reason.startswith(reason) and "drain" in self.flags, wanted)

    def is_in_service(self):
        until(lambda: not self.flags & {"drain", "down", "not_responding"}, f"{self.name} to be in service")

    def update(self, *changes):
        self.cluster.run("scontrol", "update", f"nodename={self.name}", *changes)

    def has_looked(self):
        """Returns after a whole look by the agent."""
        for _ in range(2):
            self.cluster.catch_up(self)

    def wipe(self):
        """In one step, as a hook may be reading the store."""
        self.state_dir.rename(tempfile.mkdtemp(dir=self.state_dir.parent))

    def go_down(self):
        """Waits for Slurm's RebootProgram, and does to the agent what a reboot would."""
        until((self.folder / "going-down").exists, "the RebootProgram")
        self.stop()
        self.machine.reboot()

    def come_up(self, *, wiped=False):
        if wiped:
            self.wipe()
        self.start(settled=False)
        (self.folder / "going-down").unlink()
        until(lambda: not self.flags & {"reboot_issued", "down"}, "slurmd to register", 60)


class Cluster:
    def __init__(self, stack, size, release=INSTALLED):
        if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip("Slurm is not installed; run tests/peers/install")
        if release != INSTALLED and not (PEERS / f"slurm-{release}").is_dir():
            pytest.skip(f"Slurm {release} is not unpacked; run tests/peers/install")
        self.release = release
        self._stack = stack
        self._init = None
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nv", dir="/tmp")))
        self.folder.chmod(0o755)
        self.nodes = [Node(self, f"n{number}") for number in range(1, size + 1)]

    def boot(self, count, *lines, hooks=True, files=()):
        """With the lines that `slurm install` prints. Returns the nodes, whose agents are not started."""
        self.nodes = self.nodes[:count]
        for node in self.nodes:
            node.write()
        paths = "--config", self.folder / "%n/nodevet.toml", "--endpoint", self.folder / "%n/agent.sock"
        printed = nodevet("slurm", "install", self.folder / "hooks", *paths).stdout.splitlines() if hooks else []
        (reboot := self.folder / "reboot").write_text(REBOOT.format(folder=self.folder))
        reboot.chmod(0o755)
        conf = {line.partition("=")[0]: line for line in (*printed, *HASTE, f"RebootProgram={reboot}", *lines)}
        command = [SANDBOX, "-n", str(count), *(word for file in files for word in ("-f", file))]
        command += [] if self.release == INSTALLED else ["-r", PEERS / f"slurm-{self.release}"]
        env = {**os.environ, "SLURM_SANDBOX_CONF": "\n".join(conf.values())}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self._stack.enter_context(
            subprocess.Popen([*command, "sh", "-c", "echo ready; exec cat"], env=env, **pipes)
        )
        assert holder.stdout.readline() == b"ready\n"
        self._init = _child(_child(holder.pid))
        # Outside its process namespace, so that a test can signal what it starts; hence the /proc of our own.
        self.prefix = ("nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "unshare", "--mount-proc")
        for node in self.nodes:
            self._stack.callback(node.close)
        return self.nodes

    def stop_slurmd(self, node):
        """With KILL: after TERM, 24.11.5 sometimes closes its port and hangs, and the next slurmd waits for it."""
        self._signal(f"{node.name}.pid", signal.SIGKILL)
        port = 7001 + self.nodes.index(node)
        until(lambda: self.attempt("bash", "-c", f": </dev/tcp/127.0.0.1/{port}").returncode, "slurmd to end")

    def processes_of(self, node):
        """The ids, as we see them, of its slurmd and all that this has started. They share a host name."""
        inner = Path(f"/proc/{self._init}/root/run/slurm-sandbox/{node.name}.pid").read_text().strip()
        own, found = os.readlink(f"/proc/{self._init}/root/proc/{inner}/ns/uts"), []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [int(folder.name)] if os.readlink(folder / "ns/uts") == own else []
        return found

    def cut_power(self, node):
        """Ends all that runs there, so that none of it can tell anybody."""
        node.stop()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.processes_of(node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def start_slurmd(self, node, *options):
        """Starts one that has ended, inside the sandbox, with which it ends."""
        enter = "nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "--ipc", "--pid", "unshare", "--uts"
        script = f'hostname {node.name} && exec /usr/sbin/slurmd -N {node.name} "$@"'
        subprocess.run([*enter, "sh", "-c", script, "sh", *options], check=True, timeout=60)

    def start(self, count, *lines, **options):
        for node in self.boot(count, *lines, **options):
            node.start()
        for node in self.nodes:
            node.is_in_service()
        return self.nodes

    def catch_up(self, *nodes):
        """Returns once their agents can no longer act on what they saw before. It shows in a feature that they mend."""
        for node in nodes:
            node.update("availablefeatures=nodevet_gpu_stale")
        until(lambda: all("stale" not in node.show("Features") for node in nodes), "the agents to look")

    def settle(self):
        """After `start`, where it matters that no drain for `starting` is still on its way."""
        self.catch_up(*self.nodes)
        for node in self.nodes:
            node.is_in_service()

    def attempt(self, *command):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        return subprocess.run([*self.prefix, *map(str, command)], env=env, capture_output=True, text=True, timeout=60)

    def run(self, *command):
        done = self.attempt(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run_beside_jobs(self, *command):
        """Like `run`, but in the process namespace of slurmd and its jobs."""
        enter = "nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "--pid"
        return subprocess.check_output([*enter, *map(str, command)], text=True, timeout=60)

    def submit(self, script, *options, guarded=False):
        """The script runs in the cluster's folder."""
        file = Path(tempfile.mkstemp(dir=self.folder)[1])
        file.write_text(script)
        guard = f"{NODEVET[0]} run --endpoint {self.folder}/$SLURMD_NODENAME/agent.sock --" if guarded else ""
        words = "--parsable", "-D", self.folder, "--open-mode=append", *options
        return self.run("sbatch", *words, "--wrap", f"exec {guard} sh {file}").strip()

    def jobs(self, field="State"):
        rows = self.run("squeue", "-h", "-t", "all", "-O", f"JobID:|,{field}:").split()
        return dict(row.split("|") for row in rows)

    def job_becomes(self, job, state):
        until(lambda: self.jobs()[job] == state, f"job {job} to be {state}", 60)

    def job_begins(self, job):
        """A job is RUNNING while its Prolog still runs; its output comes after that."""
        until((self.folder / f"slurm-{job}.out").exists, f"job {job} to begin", 60)

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    @property
    def conf_folder(self):
        return Path(f"/proc/{self._init}/root/etc/slurm")

    @property
    def controller_log(self):
        return Path(f"/proc/{self._init}/root/run/slurm-sandbox/log/slurmctld.log")

    def log_tails(self, count=40):
        """The last lines of each daemon's log, by its name. The logs end with the sandbox."""
        logs = sorted(self.controller_log.parent.glob("*.log"))
        return {log.name: "\n".join(log.read_text(errors="replace").splitlines()[-count:]) for log in logs}

    @contextlib.contextmanager
    def frozen_controller(self):
        self._signal("slurmctld.pid", signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal("slurmctld.pid", signal.SIGCONT)

    def _signal(self, pid_file, number):
        inner = Path(f"/proc/{self._init}/root/run/slurm-sandbox/{pid_file}").read_text().strip()
        kill = "nsenter", f"--target={self._init}", "--pid", "sh", "-c", 'kill -"$0" "$1"'
        subprocess.run([*kill, str(number.value), inner], check=True)


def _child(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])


@contextlib.contextmanager
def new_cluster(size=3, release=INSTALLED):
    """The stores are in memory: a busy disk can stall a write for seconds, which an agent reports as a fault."""
    with tempfile.TemporaryDirectory(prefix="nv", dir="/dev/shm") as memory, contextlib.ExitStack() as stack:
        cluster = Cluster(stack, size, release)
        for node in cluster.nodes:
            node.state_dir = Path(memory, node.name)
            node.options |= {"state_dir": node.state_dir, "volatile_state": False}
        yield cluster
