"""A Debian 12 machine in QEMU, with a real kernel and systemd. Whatever a test does there stays there.

    with Guest(folder) as guest:                # about 30 s, as the processor is emulated: boot once for a file
        guest.run("systemctl is-system-running --wait")    # bash, as root; gives the output, and asserts status 0
        guest.attempt("false").returncode
        guest.write("/etc/motd", "text")
        guest.share / "large.deb"               # is /mnt/share/large.deb inside
        guest.monitor("info pci")               # QEMU's monitor
        guest.run("systemctl reboot"); guest.wait_for_boot()

It has a network namespace of its own, or that of `prefix`, and so no way out. With `network`, it reaches that
namespace's addresses. Each of `disks` is a folder, whose copy is the ext4 drive /dev/vdb, /dev/vdc and so on.
The kernel's console goes to `guest.console`.
"""

import base64
import contextlib
import shlex
import socket
import subprocess

import pytest
from peers.programs import PEERS, program

FILES = PEERS / "guest"
ADDRESS = "10.0.2.15"  # QEMU's default
BOOT_TIMEOUT = 300
# Without these two, the kernel sees no PCIe errors and no hot removal.
_KERNEL = "console=ttyS0 pcie_ports=native net.ifnames=0 mitigations=off"
_HOTPLUG = "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"
_SHARE = "mkdir -p /mnt/share && mount -t 9p -o trans=virtio share /mnt/share"
_NETWORK = f"ip link set eth0 up && ip address add {ADDRESS}/24 dev eth0 && ip route add default via 10.0.2.2"


class Guest:
    def __init__(self, folder, *, prefix=("unshare", "--net"), network="", disks=(), options=()):
        """`network` is QEMU's `-netdev` without an id, such as "user". `options` are more of QEMU's."""
        if not (PEERS / "guest.done").exists():
            pytest.skip("the guest is not installed; run tests/peers/install guest")
        self.share, self.console = folder / "share", folder / "console.log"
        self._folder = folder
        self._prefix = prefix
        self._network = network
        self._disks = disks
        self._options = options

    def __enter__(self):
        self.share.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            (self._shell, far_shell), (self._monitor, far_monitor) = socket.socketpair(), socket.socketpair()
            stack.enter_context(self._shell)
            stack.enter_context(self._monitor)
            with far_shell, far_monitor:
                ends = far_shell.fileno(), far_monitor.fileno()
                qemu = stack.enter_context(subprocess.Popen(self._command(*ends), pass_fds=ends))
            stack.callback(qemu.kill)
            self._answers = stack.enter_context(self._shell.makefile("rb"))
            self._read_monitor()
            self.wait_for_boot()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def wait_for_boot(self):
        while self._read_line(BOOT_TIMEOUT) != b"ready":
            pass
        self.run(f"{_SHARE} && {_NETWORK}" if self._network else _SHARE)

    def attempt(self, script, timeout=120):
        """Standard error is part of `stdout`."""
        self._shell.sendall(base64.b64encode(script.encode()) + b"\n")
        status, _, output = self._read_line(timeout).partition(b" ")
        return subprocess.CompletedProcess(script, int(status), base64.b64decode(output).decode(errors="replace"))

    def run(self, script, timeout=120):
        done = self.attempt(f"set -e\n{script}", timeout)
        assert done.returncode == 0, f"{script}: {done.stdout}"
        return done.stdout

    def write(self, path, text):
        self.run(f"printf %s {shlex.quote(text)} | install -D -m644 /dev/stdin {shlex.quote(path)}")

    def monitor(self, command):
        self._monitor.sendall(f"{command}\n".encode())
        return self._read_monitor().partition("\n")[2]  # the first line is the echo

    def _read_monitor(self):
        self._monitor.settimeout(60)
        text = b""
        while not text.endswith(b"(qemu) "):
            more = self._monitor.recv(65536)
            assert more, "QEMU has ended"
            text += more
        return text.decode().removesuffix("(qemu) ")

    def _read_line(self, timeout):
        self._shell.settimeout(timeout)
        try:
            line = self._answers.readline()
        except TimeoutError:
            pytest.fail(f"the guest does not answer:\n{self.console.read_text(errors='replace')[-3000:]}")
        assert line, "QEMU has ended"
        return line.strip()

    def _command(self, shell, monitor):
        images = [FILES / "root.img"]
        for folder in self._disks:
            images.append(self._folder / f"disk{len(images)}.img")
            subprocess.run(["mkfs.ext4", "-qF", "-d", folder, images[-1], "8G"], check=True, capture_output=True)
        return [
            *self._prefix,
            *("setpriv", "--pdeathsig", "KILL", program("qemu-system-x86_64")),
            *("-nodefaults", "-display", "none", "-accel", "tcg", "-M", "q35", "-smp", "2", "-m", "3G"),
            *("-cpu", "Nehalem", "-global", _HOTPLUG),  # emulating newer vector instructions is slow
            *("-kernel", FILES / "vmlinuz", "-initrd", FILES / "initrd", "-append", _KERNEL),
            *("-serial", f"file:{self.console}"),
            *("-chardev", f"socket,id=shell,fd={shell}", "-serial", "chardev:shell"),
            *("-chardev", f"socket,id=monitor,fd={monitor}", "-mon", "monitor"),
            *("-virtfs", f"local,path={self.share},mount_tag=share,security_model=none"),
            *(word for image in images for word in ("-drive", f"file={image},format=raw,if=virtio,snapshot=on")),
            *(("-netdev", f"{self._network},id=net", "-device", "virtio-net,netdev=net") if self._network else ()),
            *self._options,
        ]
