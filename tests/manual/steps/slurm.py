"""A real Slurm whose one node is the page's. Its daemons end with the page's namespaces."""

import os
import socket
import subprocess
from pathlib import Path

from agents import nodevet, until
from manual.node import NAME

CONF = Path("/etc/slurm/slurm.conf")
SETTINGS = """\
ClusterName=manual
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName={name} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def _start(node, program, *options):
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    with (node.folder("slurm") / f"{program}.log").open("a") as log:
        return subprocess.Popen([program, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _shows(state, reason=""):
    def shown():
        found = _output("sinfo", "-h", "-N", "-O", "StateComplete:|,Reason:")
        return found.startswith(f"{state}|{reason}")

    until(shown, f"Slurm to show {state}")


def _controller_listens():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 6817)) == 0


def slurm_runs(node):
    """As tests/peers/slurm-sandbox does it, which gives the reasons."""
    folder = node.folder("slurm")
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    for hidden in filter(os.path.isdir, (CONF.parent, "/sys/fs/cgroup")):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", hidden], check=True)
    node.save("/etc/hosts", f"127.0.0.1 localhost {NAME}\n")
    node.save("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
    node.save(CONF, SETTINGS.format(name=NAME, folder=folder))
    node.save(CONF.with_name("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    Path("/run/munge").mkdir()
    seed = f"--seed-file={folder}/munge.seed"
    _start(node, "munged", "--foreground", f"--key-file={key}", seed, "--origin=127.0.0.1")
    until(lambda: _output("munge", "--no-input"), "munged")
    _start(node, "slurmctld", "-D", "-c")
    until(_controller_listens, "slurmctld")
    _start(node, "slurmd", "-D")
    _shows("idle")
    node.agent.switch("scratch")
    node.agent.start()  # before it has the table, so that it never drains the node for `starting`


def the_agent_is_reloaded(node):
    assert node.agent.reload().code == "reloaded"


def the_lines_are_in_slurm_conf(node):
    lines = nodevet("slurm", "install", "/etc/nodevet/hooks").stdout
    with CONF.open("a") as conf:  # the agent's `sinfo` may be reading it
        conf.write(lines)
    until(lambda: subprocess.run(["scontrol", "reconfigure"]).returncode == 0, "the reconfiguration")
    until(lambda: "nodevet-prolog" in _output("scontrol", "show", "config"), "the new configuration")
    _shows("idle")


def the_node_is_drained(node):
    _shows("idle+drain", "nodevet: operator: only a test [needs repair]")  # a hook would leave out the mark


def the_node_is_resumed(node):
    _shows("idle")
