"""The QEMU guest as a Slurm cluster of one node, on which nodevet is installed, upgraded and removed."""

import contextlib
import json
import subprocess
import sys

import pytest
from agents import until
from peers.guest_service import CONFIG, INSTALL_WHEELS, START, WAIT, ServiceGuest
from peers.programs import CHECKOUT

FIRST_RELEASE = "dd43a10"  # the commit of 0.1.0
HOOKS = "/etc/nodevet/hooks"
_CONFIG = """\
[agent]
default_checks = false
boot_grace = "0s"
[checks.kernel]
[checks.mounts]
timeout = "60s"
[slurm]
timeout = "60s"
[fleet]
"""
_SLURM_CONF = """\
ClusterName=guest
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmctldLogFile=/var/log/slurm/slurmctld.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=guest NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# Slurm resolves names only on a machine with a second address. The plug-in for cgroup v1 stays idle.
_START_SLURM = """ip address add 127.0.0.2/8 dev lo
echo CgroupPlugin=cgroup/v1 > /etc/slurm/cgroup.conf
systemctl start munge slurmctld slurmd
"""
_ADD_HOOKS = f"nodevet slurm install {HOOKS} >> /etc/slurm/slurm.conf; systemctl restart slurmctld slurmd"
_SLOW_START = "[Service]\nTimeoutStartSec=600\n"  # emulated on a busy machine, a start can take over 90 s
_ASK_FOR_EVER = f"""while :; do
    nodevet gate; echo gate $? >> /run/answers
    {HOOKS}/nodevet-prolog; echo prolog $? >> /run/answers
done"""


class PackageGuest(ServiceGuest):
    def install_first_release(self):
        """Installs 0.1.0 as its manual said, with Slurm's hooks, and starts it and Slurm."""
        archive = subprocess.run(["git", "-C", CHECKOUT, "archive", FIRST_RELEASE], capture_output=True)
        if archive.returncode:
            pytest.skip("this clone lacks the commit of 0.1.0")
        (source := self.share / "first-release").mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        self.make_wheels(source)
        self.write("/etc/slurm/slurm.conf", _SLURM_CONF)
        self.run(_START_SLURM)
        self.wait_for_slurm("idle")
        self.type(INSTALL_WHEELS.strip())
        self.write(CONFIG, _CONFIG)
        self.write("/etc/systemd/system/service.d/slow.conf", _SLOW_START)
        self.run(_ADD_HOOKS, timeout=WAIT)
        self.type(START.strip())
        self.wait_for_slurm("idle")

    def type(self, command):
        """Runs an operator's command, and shows it with its output in the test's log."""
        output = self.run(f"cd /mnt/share\n{command}", timeout=900)
        sys.stdout.write(f"$ {command}\n{output}")
        return output

    def unit(self, name, key):
        return self.run(f"systemctl show --value --property={key} {name}").strip()

    def slurm_state(self):
        """The node's state and its reason."""
        return self.attempt("sinfo --noheader --Node --format='%T %E'").stdout.strip()

    def wait_for_slurm(self, state):
        until(lambda: self.slurm_state().startswith(f"{state} "), f"the node to be {state}", WAIT)

    def memory(self):
        """What the agent must never lose: its operator's faults, its silences and its history."""
        verdict = self.wait_for("unhealthy")
        events = json.loads(self.ask("history"))["events"]
        return {
            *(
                ("fault", each["message"], each["since"])
                for each in verdict["faults"].values()
                if each["check"] == "operator"
            ),
            *(("silence", each["check"], each["until"]) for each in verdict["silences"]),
            *(("event", each["id"], each["type"], each["message"]) for each in events),
        }

    @contextlib.contextmanager
    def never_healthy(self):
        """Asks the gate and the Prolog all the time. Neither may pass, and Slurm may not get the node back."""

        def count_answers():
            return len(self.run("cat /run/answers").splitlines())

        self.write("/run/ask", _ASK_FOR_EVER)
        self.run(": > /run/answers; : > /var/log/slurm/slurmctld.log; systemd-run --collect --unit=ask sh /run/ask")
        try:
            until(lambda: count_answers() >= 2, "the first answers", WAIT)
            yield
            so_far = count_answers()
            until(lambda: count_answers() >= so_far + 3, "the last answers", WAIT)
        finally:
            self.run("systemctl stop ask")
        assert {*self.run("cat /run/answers").splitlines()} <= {"gate 1", "gate 3", "prolog 1"}
        assert "state set to IDLE" not in self.run("cat /var/log/slurm/slurmctld.log")
        assert self.slurm_state().startswith("drained nodevet: operator")
