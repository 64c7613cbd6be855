"""What went wrong for users of other health checkers."""

import asyncio
import errno
import shutil
import time
from pathlib import Path

import pytest
from checks.parts import (
    GIB,
    block,
    cpus,
    eventually,
    file_systems,
    ib_port,
    memory,
    mount,
    script,
    space,
    state_of,
    task,
    unmount,
)
from machine import brief, make, run

from nodevet.checks.attempt import attempt
from nodevet.checks.describe import describe
from nodevet.host import Host
from nodevet.runtime import children


def on_one_host(scenario, root="/"):
    async def main():
        host = Host(root)
        try:
            return await scenario(host)
        finally:
            host.close()

    return asyncio.run(main())


def test_a_slow_mount_is_not_blamed_on_another(machine, monkeypatch):
    """https://github.com/mej/nhc/issues/76"""
    mount(machine, "/slow", "nfs")
    file_systems(monkeypatch, machine, {"/slow": "hang", "/": space()})

    async def scenario(host):
        tries = [attempt(make("disk_space", path=path, timeout="3s"), host) for path in ("/slow", "/")]
        return [brief(await each) for each in asyncio.as_completed(map(asyncio.create_task, tries))]

    assert on_one_host(scenario, machine.root) == [["pass mount:/"], ["fail mount:/slow mount-hung"]]


def test_a_stale_mount_fails_unless_the_site_opts_out(machine, monkeypatch):
    """https://github.com/mej/nhc/issues/77"""
    machine.path("/proc/self/mountinfo").unlink()
    machine.write("/proc/mounts", "proj /proj gpfs rw 0 0\n")
    file_systems(monkeypatch, machine, {"/proj": errno.ESTALE})
    [finding] = machine.run(make("mount", path="/proj", options="rw"))
    assert (finding.code, finding.message) == ("mount-stale", "/proj is mounted but stale: Stale file handle")
    assert brief(machine.run(make("mount", path="/proj", options="rw", alive=False))) == ["pass mount:/proj"]


def test_a_full_root_under_rootfs_fails(machine, monkeypatch):
    """https://github.com/mej/nhc/issues/44"""
    machine.write("/proc/self/mountinfo", "")
    mount(machine, "/", "rootfs", "rootfs")
    mount(machine, "/", "xfs", "/dev/sda1")
    file_systems(monkeypatch, machine, {"/": space(free=GIB)})
    assert brief(machine.run(make("disk_space", path="/", min_free="10%"))) == ["fail mount:/ disk-full"]
    assert brief(machine.run(make("mount", path="/", type="xfs"))) == ["pass mount:/"]


@pytest.mark.parametrize("name", ["sshd", "sshd:", "/usr/sbin/sshd"])
def test_an_sshd_that_rewrites_its_title_is_running(machine, name):
    """https://github.com/mej/nhc/issues/151"""
    task(machine, 900, "sshd", title="sshd: /usr/sbin/sshd -D [listener] 0 of 10-100 startups")
    assert brief(machine.run(make("process", name=name, user="root"))) == ["pass service:sshd"]
    assert brief(machine.run(make("process", name=name, command_line="sshd:"))) == ["pass service:sshd"]


def test_a_big_node_counts_its_cpus_quickly(machine):
    """https://github.com/mej/nhc/issues/118"""
    cpus(machine, 2, 128, 256)

    def quick():  # the best of several tries, as the machine may be busy
        start = time.monotonic()
        assert brief(machine.run(make("cpu", sockets=2, cores=128, threads=256))) == ["pass node"]
        return time.monotonic() - start < 0.5

    eventually(quick)


def test_a_command_leaves_no_timer_behind():
    """https://github.com/mej/nhc/issues/104"""
    check = make("script", command=["sh", "-c", "echo $$"], timeout="100s")
    [finding] = run(check)
    assert finding.outcome == "pass"
    assert not state_of(int(finding.message))


def test_a_timeout_leaves_no_zombie(tmp_path):
    """https://github.com/kubernetes/node-problem-detector/issues/726"""
    check = make("script", command=[script(tmp_path / "slow", f"echo $$ >{tmp_path}/pid; exec sleep 60")], timeout="2s")

    async def scenario(host):
        findings = await attempt(check, host)
        await asyncio.to_thread(eventually, lambda: not state_of(int((tmp_path / "pid").read_text())))
        return brief(findings)

    assert on_one_host(scenario) == ["fail node script-timeout"]


def test_an_unkillable_check_stops_no_other_and_is_not_started_twice(tmp_path, monkeypatch):
    """https://github.com/kubernetes/node-problem-detector/issues/1050"""
    starts, release = tmp_path / "starts", tmp_path / "release"
    body = f"echo $$ >>{starts}; until [ -e {release} ]; do sleep 0.05; done"
    stuck = make("script", command=[script(tmp_path / "stuck", body)], timeout="2s")

    async def scenario(host):
        with monkeypatch.context() as patch:
            patch.setattr(children.Child, "_signal_group", lambda *_: True)  # as in state D
            patch.setattr(children, "_die_with_pipe", lambda *_: None)
            tries = [brief(await attempt(check, host)) for check in (stuck, stuck, make("script", command="true"))]
        assert tries == [["fail node script-timeout"], ["fail node script-timeout"], ["pass node"]]
        [pid] = starts.read_text().split()
        release.touch()
        await asyncio.to_thread(eventually, lambda: not state_of(pid))
        assert brief(await attempt(stuck, host)) == ["pass node"]

    try:
        on_one_host(scenario)
    finally:
        release.touch()


def test_a_child_that_holds_the_pipe_does_not_delay_the_result():
    """https://github.com/kubernetes/node-problem-detector/issues/372"""
    [finding] = run(make("script", command=["sh", "-c", "sleep 60 & echo done"]))
    assert (finding.outcome, finding.message) == ("pass", "done")


def test_a_read_only_remount_is_judged_by_the_present_state(machine):
    """https://github.com/kubernetes/node-problem-detector/issues/474"""
    check = make("mount", path="/data", options="rw")
    table = machine.path("/proc/self/mountinfo").read_text()
    machine.path("/data").mkdir()
    # After an error only the superblock is read-only; the mount's own flags still say rw.
    machine.write("/proc/self/mountinfo", table + "2 1 8:2 / /data rw - ext4 /dev/sdb1 ro,errors=remount-ro\n")
    assert machine.run(check)[0].message == "/data is mounted read-only, expected rw"
    unmount(machine, "/data")
    mount(machine, "/data")
    assert brief(machine.run(check)) == ["pass mount:/data"]


def test_could_not_read_is_not_a_value(machine, monkeypatch):
    """https://github.com/mej/nhc/pull/152"""
    monkeypatch.setenv("TMPDIR", "/dev/full")
    checks = [make("memory", size="64GiB"), make("cpu", sockets=2), make("infiniband", device="mlx5_0")]
    memory(machine)
    cpus(machine, 2, 2, 2)
    ib_port(machine)
    assert [machine.run(check)[0].outcome for check in checks] == ["pass"] * 3
    machine.write("/proc/meminfo", "")
    shutil.rmtree(machine.path("/sys"))
    assert [machine.run(check)[0].outcome for check in checks] == ["unknown"] * 3


def test_a_description_does_not_require_a_users_login(machine):
    """https://github.com/mej/nhc/issues/27"""
    mount(machine, "/run/user/1000", "tmpfs", "tmpfs")
    mount(machine, "/run/user/1000/gvfs", "fuse.gvfsd-fuse", "gvfsd-fuse", "rw,user_id=1000")
    assert {Path(each.options["path"]) for each in on_one_host(describe, machine.root)} == {Path("/")}


def test_a_blocked_command_line_does_not_kill_a_daemon(machine):
    """https://github.com/mej/nhc/issues/95 and https://github.com/aws/efs-utils/issues/374"""
    task(machine, 10, "slurmd")
    task(machine, 11, "python", "D")
    block(machine, "/proc/11/cmdline")
    assert brief(machine.run(make("process", name="slurmd", command_line="slurmd"))) == ["pass service:slurmd"]
    assert brief(machine.run(make("process", name="python"))) == ["pass service:python"]
    blocked = make("process", name="python", command_line="x", timeout="1s")
    assert brief(machine.run(blocked)) == ["unknown service:python"]
