"""The QEMU guest as a node: it has drives and adapters that can be broken, and nodevet is installed as a service."""

import json
import subprocess
import sys
import time
import tomllib

from agents import toml
from peers.guest import Guest
from peers.programs import CHECKOUT

from nodevet.checks.defaults import DEFAULTS

WAIT = 240  # seconds; the processor is emulated
CONFIG = "/etc/nodevet/nodevet.toml"
JOB = "/run/job"  # while it exists, the node is not idle
# As docs/start/install.md and docs/operate/agent.md have it.
INSTALL_WHEELS = f"""cd /mnt/share
python3 -m venv /opt/nodevet
/opt/nodevet/bin/pip install --no-index --find-links wheels --upgrade pip
/opt/nodevet/bin/pip install --no-index --find-links wheels nodevet
ln -s /opt/nodevet/bin/nodevet /usr/local/bin/
mkdir -p /etc/nodevet
nodevet init > {CONFIG}
"""
START = """nodevet doctor
nodevet init --systemd > /etc/systemd/system/nodevet.service
systemctl enable --now nodevet
"""
QUICK = {"every": "10s", "timeout": "60s", "recover_after": 1}
_REPAIR = {"idle_command": ["test", "!", "-e", JOB], "reboot_command": ["systemctl", "reboot"], "every": "3s"}
_DEVICES = (
    *(f"pcie-root-port,id=port{number},chassis={number + 1}" for number in range(3)),
    "nvme,id=first,serial=FIRST,drive=first,bus=port0",
    "nvme,id=second,serial=SECOND,drive=second,bus=port1",
    "virtio-net-pci,id=nic,bus=port2,aer=on,romfile=",
    "ide-hd,serial=SATA,drive=sata",
    *(f"virtio-net-pci,id=member{n},netdev=net{n},mac=52:54:00:00:00:0{n},romfile=" for n in range(2)),
)


class ServiceGuest(Guest):
    """Besides those of its devices, it has the images `third` and `fourth`, for drives that a test plugs in."""

    def __init__(self, folder):
        options = [word for n in range(2) for word in ("-netdev", f"user,id=net{n},restrict=on")]
        for name in ("first", "second", "third", "fourth", "sata"):
            with open(folder / f"{name}.img", "wb") as image:
                image.truncate(512 << 20)
            options += "-blockdev", f"driver=file,node-name={name},filename={image.name}"
        super().__init__(folder, options=[*options, *(word for each in _DEVICES for word in ("-device", each))])

    def make_wheels(self, source):
        pip = sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", self.share / "wheels"
        subprocess.run([*pip, source, "pip"], check=True)

    def install(self):
        self.make_wheels(CHECKOUT)
        self.run(INSTALL_WHEELS, timeout=900)
        names = {*DEFAULTS, *tomllib.loads(self.run(f"cat {CONFIG}"))["checks"]} - {"kernel"}
        self.configure("quick", {"repair": _REPAIR} | {f"checks.{name}": QUICK for name in sorted(names)})
        self.run(START)

    def configure(self, name, tables):
        self.write(f"/etc/nodevet/conf.d/{name}.toml", toml(tables))

    def ask(self, command):
        """The JSON that a command prints, whatever its status."""
        return self.attempt(f"nodevet {command} --json --timeout 60s").stdout

    def wait_for(self, state, *faults):
        """Waits for a verdict with this state and at least these faults, each given as `CHECK SUBJECT CODE`."""
        deadline = time.monotonic() + WAIT
        while True:  # asking takes seconds, so there is no pause
            text = self.ask("status")
            verdict = json.loads(text) if text.startswith("{") else {"state": "", "faults": []}
            shown = {"{check} {subject} {code}".format(**fault): fault for fault in verdict["faults"]}
            if verdict["state"] == state and shown.keys() >= {*faults}:
                return verdict | {"faults": shown}
            assert time.monotonic() < deadline, f"waited for {state} {faults}:\n{text}\n{self.run('dmesg | tail -30')}"

    def controller(self, serial):
        """The kernel's name for an NVMe drive, once it has a namespace."""
        script = f"""until name=$(grep -ls {serial} /sys/class/nvme/*/serial | cut -d/ -f5) && [ -b /dev/${{name}}n1 ]
            do sleep 0.5; done; echo $name"""
        return self.run(script).strip()

    def order(self, command):
        """Gives QEMU's monitor a command that should print nothing, or OK."""
        answer = self.monitor(command).strip()
        assert not answer or answer.startswith("OK"), answer
