"""mount, disk_space and file."""

import errno
import os

import pytest
from checks.parts import GIB, file_systems, mount, space, unmount
from machine import brief, make, run

from nodevet.errors import BadInput
from nodevet.host import probe_pool


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"type": "nfs", "source": "server:/home/", "options": "ro,hard"}, "pass mount:/my home"),
        ({"type": ["lustre", "gpfs"]}, "fail mount:/my home mount-type"),
        ({"source": "other:/home"}, "fail mount:/my home mount-source"),
        ({"options": "rw"}, "fail mount:/my home mount-options"),
    ],
)
def test_a_mount_is_compared_with_the_table(machine, options, expected):
    mount(machine, "/my home", "nfs4", "server:/home", "ro,hard")
    assert brief(machine.run(make("mount", path="/my home/", **options))) == [expected]


@pytest.mark.parametrize(
    ("options", "answer", "codes"),
    [
        ({"type": "xfs", "source": "a:/b", "options": "noexec"}, None, ["mount-type", "mount-source", "mount-options"]),
        ({"options": "noexec", "write": True}, errno.ENOSPC, ["mount-options", "mount-unwritable"]),
        ({"type": "lustre", "write": True}, errno.ENOSPC, ["mount-type"]),  # it is not written to
        ({"options": "noexec", "write": True}, errno.EIO, ["mount-options", "mount-stale"]),
        ({"options": "noexec", "write": True}, errno.EACCES, ["mount-options", ""]),
    ],
)
def test_one_fault_of_a_mount_hides_no_other(machine, monkeypatch, options, answer, codes):
    mount(machine, "/data", "nfs4")
    file_systems(monkeypatch, machine, {"/data/*": answer} if answer else {})
    findings = machine.run(make("mount", path="/data", **options))
    assert [finding.code for finding in findings] == codes and all(finding.shared for finding in findings)


def test_a_full_disk_does_not_hide_a_lack_of_inodes(machine, monkeypatch):
    mount(machine, "/data")
    file_systems(monkeypatch, machine, {"/data": space(free=GIB, free_inodes=19)})
    assert [each.code for each in machine.run(make("disk_space", path="/data"))] == ["disk-full", "inodes-full"]


def test_a_folder_is_not_a_mount_but_a_link_to_one_is(machine):
    mount(machine, "/data")
    machine.path("/data/inside").mkdir()
    machine.path("/link").symlink_to("data")
    for path, outcome in [("/data/inside", "fail"), ("/nowhere", "fail"), ("/link", "pass")]:
        assert [finding.outcome for finding in machine.run(make("mount", path=path))] == [outcome]


def test_a_network_mount_stays_shared_while_it_is_missing(machine):
    check = make("mount", path="/data", options="noexec")
    mount(machine, "/data", "lustre")
    assert machine.run(check)[0].shared
    unmount(machine, "/data")
    [finding] = machine.run(check)
    assert (finding.code, finding.shared) == ("mount-missing", True)
    mount(machine, "/data", "xfs")
    assert not machine.run(check)[0].shared


def test_automounts(machine):
    mount(machine, "/home", "autofs", "auto.home", "rw,indirect")
    mount(machine, "/apps", "autofs", "auto.direct", "rw,direct")
    for path, outcome in [("/home", "pass"), ("/home/nobody", "fail"), ("/apps", "fail")]:
        assert [finding.outcome for finding in machine.run(make("mount", path=path))] == [outcome]
    mount(machine, "/apps", "nfs", "server:/apps")
    assert brief(machine.run(make("mount", path="/apps", type="nfs"))) == ["pass mount:/apps"]


def test_with_no_path_the_nodes_own_network_mounts_are_asked(machine, monkeypatch):
    assert brief(machine.run(make("mount"))) == ["pass node"]
    mount(machine, "/home", "autofs", "auto.home", "rw,indirect")
    for path in ("/good", "/hung", "/home/ann", "/run/user/1000/share"):
        mount(machine, path, "nfs4")
    file_systems(monkeypatch, machine, {"/hung": "hang"})
    assert brief(machine.run(make("mount"))) == ["pass mount:/good", "fail mount:/hung mount-hung"]


@pytest.mark.parametrize(
    ("own", "left"),
    [
        ({"fail_for": "3m"}, True),
        ({"path": "/link"}, True),
        ({"path": "/scratch/inside"}, False),
        ({"alive": False}, False),
        ({"groups": ["deep"]}, False),
        ({"mode": "observe"}, False),
    ],
)
def test_with_no_path_a_mount_is_left_to_its_own_check(machine, own, left):
    for path in ("/home", "/scratch"):
        mount(machine, path, "nfs4")
    machine.path("/link").symlink_to("scratch")
    every, scratch = make("mount"), make("mount", **{"path": "/scratch", **own})
    every.neighbours = [every, scratch]
    machine.run(scratch)
    assert brief(machine.run(every)) == ["pass mount:/home", *([] if left else ["pass mount:/scratch"])]


def test_the_write_probe_leaves_nothing(machine):
    mount(machine, "/data")
    assert brief(machine.run(make("mount", path="/data", write=True))) == ["pass mount:/data"]
    assert not list(machine.path("/data").iterdir())


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (errno.EROFS, "fail mount:/data mount-unwritable"),
        (errno.EIO, "fail mount:/data mount-stale"),
        (errno.EACCES, "unknown mount:/data"),
    ],
)
def test_a_write_that_is_refused(machine, monkeypatch, answer, expected):
    mount(machine, "/data")
    file_systems(monkeypatch, machine, {"/data/*": answer})
    assert brief(machine.run(make("mount", path="/data", write=True))) == [expected]


def test_a_mount_that_is_read_only_for_the_host_alone_is_unwritable(machine):
    mount(machine, "/data", options="ro")
    assert brief(machine.run(make("mount", path="/data", write=True))) == ["fail mount:/data mount-unwritable"]


def test_a_root_that_is_read_only_for_the_agent_alone_is_no_fault(machine, monkeypatch):
    file_systems(monkeypatch, machine, {"/data": (*space()[:8], os.ST_RDONLY, 255)})
    mount(machine, "/data")
    [finding] = machine.run(make("mount", path="/data", write=True))
    assert finding.outcome == "unknown" and "read-only for the agent" in finding.message


def test_an_absolute_link_leads_to_the_hosts_file(machine):
    mount(machine, "/mnt/lustre")
    machine.write("/run/only-on-the-host.pid", "1")
    machine.path("/var").mkdir()
    for link, target in {"/scratch": "/mnt/lustre", "/var/run": "/../run", "/etc": "/none", "/loop": "/loop"}.items():
        machine.path(link).symlink_to(target)
    assert brief(machine.run(make("mount", path="/scratch", write=True))) == ["pass mount:/scratch"]
    assert brief(machine.run(make("disk_space", path="/scratch", min_free="1"))) == ["pass mount:/scratch"]
    for path, outcome in [("/var/run/only-on-the-host.pid", "pass"), ("/etc/passwd", "fail"), ("/loop", "unknown")]:
        assert [finding.outcome for finding in machine.run(make("file", path=path))] == [outcome]


@pytest.mark.parametrize(
    "volume",
    [
        "/var/lib/kubelet/pods/0b5e1c52-7d0e-4b8f-9d55-3f6a1c2e9a10/volumes/kubernetes.io~nfs/data",
        "/data/k8s/pods/0b5e1c52-7d0e-4b8f-9d55-3f6a1c2e9a10/volume-subpaths/data/main/0",
        "/var/lib/kubelet/plugins/kubernetes.io/csi/cephfs.csi.ceph.com/5f1c/globalmount",
    ],
)
def test_with_no_path_a_pods_own_volume_is_not_the_nodes(machine, monkeypatch, volume):
    for path in (volume, "/pods/shared"):
        mount(machine, path, "nfs4")
    file_systems(monkeypatch, machine, {volume: errno.ESTALE})
    assert brief(machine.run(make("mount"))) == ["pass mount:/pods/shared"]


def test_a_probe_child_of_another_release_is_no_hung_mount(machine, monkeypatch):
    mount(machine, "/data")
    monkeypatch.setattr(probe_pool, "_COMMAND", (*probe_pool._COMMAND[:-1], "0"))
    [finding] = machine.run(make("mount", path="/data"))
    assert finding.outcome == "unknown" and "restart the agent" in finding.message


def test_no_mount_table_is_unknown(machine):
    machine.write("/proc/self/mountinfo", "")
    assert brief(machine.run(make("mount", path="/data"))) == ["unknown node"]


@pytest.mark.parametrize("options", [{"path": "data"}, {"type": "nfs"}])
def test_a_mount_needs_an_absolute_path(options):
    with pytest.raises(BadInput, match=r"checks\.test\.path: "):
        make("mount", **options)


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        (space(), {}, "pass mount:/data"),
        (space(free=GIB), {}, "fail mount:/data disk-full"),
        (space(), {"min_free": "60GiB"}, "fail mount:/data disk-full"),
        (space(free_inodes=19), {}, "fail mount:/data inodes-full"),
        (space(inodes=0, free_inodes=0), {"min_free_inodes": 100}, "pass mount:/data"),
        (space(total=0, free=0), {}, "skip mount:/data"),
        (errno.ENOENT, {}, "unknown mount:/data"),
    ],
)
def test_disk_space(machine, monkeypatch, answer, options, expected):
    mount(machine, "/data")
    file_systems(monkeypatch, machine, {"/data": answer})
    assert brief(machine.run(make("disk_space", path="/data", **options))) == [expected]


def test_a_read_only_file_system_is_never_full(machine):
    mount(machine, "/image", "squashfs", options="ro")
    assert brief(machine.run(make("disk_space", path="/image", min_free="100%"))) == ["skip mount:/image"]


def test_real_file_systems(tmp_path):
    assert brief(run(make("mount", path="/proc", type="proc"))) == ["pass mount:/proc"]
    assert run(make("disk_space", path=str(tmp_path), min_free="1000PiB"))[0].code == "disk-full"


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        ("/dev/null", {"type": "char"}, "pass file:/dev/null"),
        ("/dev/null", {"type": "block"}, "fail file:/dev/null file-type"),
        ("/dev", {"type": "dir"}, "pass file:/dev"),
        ("/dev/null/x", {}, "fail file:/dev/null/x file-missing"),
    ],
)
def test_real_files(path, options, expected):
    assert brief(run(make("file", path=path, **options))) == [expected]


def test_a_dangling_link_is_missing(machine):
    machine.path("/link").symlink_to("nowhere")
    assert brief(machine.run(make("file", path="/link"))) == ["fail file:/link file-missing"]


@pytest.mark.parametrize(
    ("answer", "code"), [("hang", "mount-hung"), (errno.ESTALE, "mount-stale"), (errno.EACCES, "")]
)
def test_a_file_that_cannot_be_reached_is_not_missing(machine, monkeypatch, answer, code):
    mount(machine, "/apps", "nfs")
    file_systems(monkeypatch, machine, {"/apps/ready": answer})
    [finding] = machine.run(make("file", path="/apps/ready", timeout="2s" if answer == "hang" else "60s"))
    assert (finding.subject, finding.code, finding.shared) == ("file:/apps/ready", code, True)
