"""The default checks, and those that `describe` suggests."""

import asyncio
import re

from checks.parts import block, cluster_node, file_systems, mount, space
from machine import make, run

from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.describe import describe
from nodevet.host import Host


def outcomes(machine, but=""):
    checks = {name: make(**options) for name, options in DEFAULTS.items() if name not in ("clock", "disk", but)}
    for _ in range(2):
        found = {finding.outcome for check in checks.values() for finding in machine.run(check)}
        machine.time += 600
    return found


def suggested(root):
    async def main():
        host = Host(root)
        try:
            return await describe(host)
        finally:
            host.close()

    return {suggestion.name: suggestion.options for suggestion in asyncio.run(main())}


def test_an_almost_empty_root_does_not_fail(machine):
    assert outcomes(machine) == {"pass", "skip", "unknown"}


def test_a_busy_node_with_old_errors_and_spare_ports_has_no_complaint(machine):
    cluster_node(machine)
    assert outcomes(machine, but="gpu") == {"pass", "skip"}  # its GPUs have no driver


def test_this_machine_has_no_critical_failure():
    for options in DEFAULTS.values():
        check = make(**options)
        for finding in run(check):
            assert finding.outcome != "fail" or check.severity == "warning", finding
            assert finding.outcome != "unknown" or "crashed" not in finding.message  # the log may tell of any crash


def test_a_cluster_node_is_described(machine, monkeypatch):
    cluster_node(machine)
    file_systems(monkeypatch, machine, {"/": space()})
    assert suggested(machine.root) == {
        "mount_root": {"kind": "mount", "path": "/", "type": "ext4", "options": ["rw"]},
        "disk_root": {"kind": "disk_space", "path": "/"},
        "mount_scratch": {"kind": "mount", "path": "/scratch", "type": "lustre", "options": ["rw"]},
        "memory_size": {"kind": "memory", "size": "515584MiB", "tolerance": "1%"},
        "swap": {"kind": "swap", "size": "8192MiB"},
        "cpus": {"kind": "cpu", "sockets": 2, "cores": 4, "threads": 8},
        "link_eno1": {"kind": "ethernet", "device": "eno1", "speed": "25 Gb/s"},
        "ib_mlx5_0_1": {"kind": "infiniband", "device": "mlx5_0", "port": 1, "rate": "400 Gb/s"},
        "gpu_10de_2330": {"kind": "pcie", "id": "10de:2330", "count": 2, "width": 16},
        "sshd": {"kind": "process", "name": "sshd", "user": "root"},
        "slurmd": {"kind": "process", "name": "slurmd", "user": "root"},
        "munged": {"kind": "process", "name": "munged"},
        "nvidia_persistenced": {"kind": "process", "name": "nvidia-persistenced", "user": "root"},
    }


def test_mounts_that_come_and_go_are_left_out(machine):
    machine.write("/etc/hosts", "")
    mount(machine, "/etc/hosts")
    mount(machine, "/snap/core/1", "squashfs", "/dev/loop0", "ro")
    mount(machine, "/var/lib/kubelet/pods/1/volumes/a", "nfs4")
    mount(machine, "/media/ann/stick", "vfat")
    mount(machine, "/tmp", "tmpfs", "tmpfs")
    mount(machine, "/net", "autofs", "auto.net", "rw,indirect")
    mount(machine, "/net/apps", "nfs4")
    mount(machine, "/mnt/ann", "fuse.juicefs", "jfs", "rw,user_id=1000")
    mount(machine, "/var/lib/docker", "xfs")
    assert {options["path"] for options in suggested(machine.root).values()} == {"/", "/var/lib/docker"}


def test_names_are_bare_and_unique(machine):
    for path in ("/a b", "/a-b", "/a/b", "/é"):
        mount(machine, path, "nfs", options="ro")
    names = [name for name in suggested(machine.root) if name.startswith("mount")]
    assert names == ["mount_root", "mount_a_b", "mount_a_b_2", "mount_a_b_3", "mount"]


def test_what_hangs_or_would_not_pass_is_left_out(machine, monkeypatch):
    cluster_node(machine)
    block(machine, "/sys/class/infiniband/mlx5_0/ports/1/state")
    file_systems(monkeypatch, machine, {"/scratch": "hang", "/": space(free=0)})
    names = set(suggested(machine.root))
    assert {"mount_root", "link_eno1", "cpus"} <= names
    assert not {"mount_scratch", "ib_mlx5_0_1", "disk_root"} & names


def test_this_machine_passes_its_own_description():
    suggestions = suggested("/")
    assert {"memory_size", "swap"} <= set(suggestions)
    for name, options in suggestions.items():
        assert re.fullmatch(r"[a-z0-9_]+", name) and name not in DEFAULTS
        if options["kind"] != "process":  # other tests start and end programs with daemons' names
            assert {finding.outcome for finding in run(make(**options))} == {"pass"}
