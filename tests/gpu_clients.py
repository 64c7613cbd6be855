"""Stand-ins for nvidia-smi and systemctl, whose services hold a GPU in a made-up /proc."""

import os
import shutil

from agents import Switch

ADDRESS = "0000:3b:00.0"
SYSTEMCTL = """
verb=$1; shift; eval "unit=\\${$#}"
case $verb in
is-active) [ -e $S/active/$unit ] && echo active || { echo inactive; exit 3; } ;;
show) cat $S/properties/$unit 2>/dev/null; exit 0 ;;
stop) echo stop $unit >> $S/calls; rm $S/active/$unit; rm -f $P/$(cat $S/pids/$unit)/fd/3 ;;
start) for unit; do case $unit in --*) continue ;; esac
  [ -e $S/broken ] && { echo "Job for $unit failed"; exit 1; }
  echo start $unit >> $S/calls; touch $S/active/$unit; ln -sf /dev/nvidia2 $P/$(cat $S/pids/$unit)/fd/3; done ;;
esac
"""
NVIDIA_SMI = """
case "$*" in
--query-gpu=pci*) echo "00000000:5E:00.0, Enabled"; echo "00000000:86:00.0, Disabled" ;;
--query-gpu*) [ -e $S/sick ] && { echo "[GPU requires reset]"; exit 0; }
  [ -e $S/persistent ] && echo Enabled || echo Disabled ;;
"-i 0000:3b:00.0 -pm 0") echo pm 0 >> $S/calls; rm -f $S/persistent $P/900/fd/3 ;;
"-i 0000:3b:00.0 -pm 1") echo pm 1 >> $S/calls; touch $S/persistent ;;
-i*) echo "$*" >> $S/calls ;;
"--gpu-reset --id=0000:3b:00.0")
  if ls -l $P/*/fd/3 2>/dev/null | grep -v /901/ | grep -q 'nvidia2$'; then
    echo refused >> $S/calls
    printf 'The following GPUs could not be reset:\\n  GPU 00000000:3B:00.0: In use by another client\\n'; exit 255
  fi
  echo reset >> $S/calls; exec $S/reset.sh ;;
*) exit 2 ;;
esac
"""
PERSISTENCED, FABRIC_MANAGER = 900, 901  # as in the script


class GpuHost:
    """The agent finds nothing on its PATH but the stand-ins and the few tools that they use."""

    def __init__(self, agent, machine):
        self.machine, self.state = machine, agent.folder / "clients"
        self.bin = self.state / "bin"
        for name in ("bin", "active", "pids", "properties"):
            (self.state / name).mkdir(parents=True)
        for tool in ("sh", "cat", "rm", "ln", "ls", "grep", "touch", "sleep"):
            (self.bin / tool).symlink_to(shutil.which(tool, path=os.defpath))
        (self.state / "calls").touch()
        self.reset = Switch(self.state, "reset")
        self.program("systemctl", SYSTEMCTL)
        self.program("nvidia-smi", NVIDIA_SMI)
        machine.write(f"/proc/driver/nvidia/gpus/{ADDRESS}/information", "Model: \t\t H100\nDevice Minor: \t 2\n")
        agent.env["PATH"] = str(self.bin)
        agent.options["root"] = machine.root

    def program(self, name, body):
        (self.bin / name).write_text(f"#!/bin/sh\nS={self.state} P={self.machine.path('/proc')}\n{body}\n")
        (self.bin / name).chmod(0o755)

    def process(self, pid, name, group="user.slice/session-1.scope", device="/dev/nvidia2"):
        """Returns its open file, which a test removes to make it let go."""
        self.machine.write(f"/proc/{pid}/stat", f"{pid} ({name[:15]}) S 1 " + "0 " * 30)
        self.machine.write(f"/proc/{pid}/cgroup", f"0::/{group}\n")
        (file := self.machine.path(f"/proc/{pid}/fd/3")).parent.mkdir()
        file.symlink_to(device)
        return file

    def service(self, unit, pid, name, **properties):
        self.process(pid, name, f"system.slice/{unit}")
        (self.state / "active" / unit).touch()
        (self.state / "pids" / unit).write_text(str(pid))
        lines = [f"{key}={value}\n" for key, value in ({"MainPID": pid} | properties).items()]
        (self.state / "properties" / unit).write_text("".join(lines))

    def with_usual_clients(self):
        self.service("nvidia-persistenced.service", PERSISTENCED, "nvidia-persistenced")
        self.service("nvidia-fabricmanager.service", FABRIC_MANAGER, "nv-fabricmanager")
        self.service("nvidia-dcgm.service", 902, "nv-hostengine", RequiredBy="dcgm-exporter.service")
        self.service("dcgm-exporter.service", 903, "dcgm-exporter")
        (self.state / "persistent").touch()

    @property
    def calls(self):
        return (self.state / "calls").read_text().replace(".service", "").splitlines()

    @property
    def running(self):
        return {*os.listdir(self.state / "active"), *(file.name for file in self.state.glob("persistent"))}
