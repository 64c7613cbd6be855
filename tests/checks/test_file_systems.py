"""Local and FUSE file systems that the kernel has stopped, or whose daemon has died."""

import errno
import shutil
import time

import pytest
from checks.parts import file_systems, fill, link, mount, unmount
from machine import brief, make

POD = "/var/lib/kubelet/pods/0b5e1c52-7d0e-4b8f-9d55-3f6a1c2e9a10/volumes/kubernetes.io~csi/data/mount"
WELL = ["pass node"]
READ_ONLY = ["fail mount:/local mount-read-only"]


def table(machine, *rows):
    """Each row is `DEVICE PATH FLAG TYPE SOURCE OPTIONS`, where the flag is the mount's own."""
    lines = []
    for number, row in enumerate(rows, 20):
        device, path, flag, rest = row.split(" ", 3)
        machine.path(path).mkdir(parents=True, exist_ok=True)
        lines.append(f"{number} 1 {device} / {path} {flag},relatime shared:1 - {rest}\n")
    machine.write("/proc/self/mountinfo", "".join(lines))


def errors(machine, device, count, age):
    fill(machine, f"/sys/fs/ext4/{device}", {"errors_count": count, "last_error_time": int(time.time() - age)})


@pytest.mark.parametrize(
    ("rows", "fstab", "expected"),
    [
        (["8:2 /local rw ext4 /dev/sdb rw,errors=remount-ro,emergency_ro"], "", READ_ONLY),
        (["8:2 /local rw ext4 /dev/sdb rw,shutdown"], "", READ_ONLY),
        (["0:40 /local rw btrfs /dev/sdb ro,subvol=/"], "", READ_ONLY),
        (["8:2 /local ro xfs /dev/sdb ro"], "UUID=1 /local/ xfs defaults 0 0", READ_ONLY),
        (["8:2 /local rw ext4 /dev/sdb ro", "8:2 /srv/bound rw ext4 /dev/sdb ro"], "", READ_ONLY),
        (["8:2 /sysroot ro xfs /dev/sdb ro", "8:2 /local rw xfs /dev/sdb ro"], "", READ_ONLY),
        (["8:2 /srv ro xfs /dev/sdb ro", "8:2 /local rw xfs /dev/sdb ro"], "/dev/sdb /srv xfs rw", READ_ONLY),
        (["7:0 /local rw ext4 /dev/loop0 ro"], "/local.img /local ext4 loop", READ_ONLY),
        (["8:2 /boot/efi rw vfat /dev/sda2 ro"], "", ["warn mount:/boot/efi mount-read-only"]),
        (
            ["8:2 /media/disk rw ext4 /dev/sdb ro"],
            "/dev/sdb /media/disk auto",
            ["fail mount:/media/disk mount-read-only"],
        ),
        (
            ["8:2 /a/containers/b rw xfs /dev/sdb ro"],
            "UUID=1 /a/containers/b xfs",
            ["fail mount:/a/containers/b mount-read-only"],
        ),
        # Read-only on purpose:
        (["8:2 /local rw ext4 /dev/sdb ro"], "/dev/sdb /local ext4 ro", WELL),
        (["8:2 /local ro ext4 /dev/sdb ro"], "/dev/sdb /local ext4 noatime,ro", WELL),
        (["8:1 / ro ext2 /dev/root ro"], "#/dev/root / ext2 defaults", WELL),
        (["8:1 / ro ext4 /dev/sda1 ro", "8:1 /srv/bound rw ext4 /dev/sda1 ro"], "", WELL),
        (["7:0 / rw squashfs /dev/loop0 ro"], "/dev/sda1 / auto defaults", WELL),
        (["0:50 / ro overlay overlay ro"], "LABEL=root / ext4 defaults", WELL),
        (["8:1 / ro ext4 /dev/sda1 rw"], "/dev/sda1 / ext4 defaults", WELL),  # a sandbox, or OSTree
        # Not the node's:
        (["7:0 /mnt/image rw ext4 /dev/loop0 ro"], "", WELL),
        (["8:2 /media/usb rw vfat /dev/sdb ro"], "/dev/sdb /media/usb auto user,noauto", WELL),
        (["8:2 /media/ann/stick rw vfat /dev/sdb ro"], "", WELL),
        ([f"8:2 {POD} rw ext4 /dev/sdb rw,emergency_ro"], "", WELL),
        (["253:9 /var/lib/docker/devicemapper/mnt/1f rw xfs /dev/dm-9 ro"], "", WELL),
    ],
)
def test_with_no_path_a_file_system_that_should_take_writes_must(machine, rows, fstab, expected):
    table(machine, *rows)
    machine.write("/etc/fstab", fstab)
    findings = machine.run(make("mount"))
    assert brief(findings) == expected and not findings[0].shared


def test_a_write_protected_disk_overrules_fstab(machine):
    table(machine, "254:0 / ro ext4 /dev/vda ro")
    machine.write("/etc/fstab", "/dev/vda / ext4 defaults")
    machine.write("/sys/dev/block/254:0/ro", "1\n")
    assert brief(machine.run(make("mount"))) == WELL


def test_a_check_of_its_own_takes_a_stopped_file_system(machine):
    table(machine, "8:2 /a rw ext4 /dev/sdb rw,emergency_ro", "8:2 /local rw ext4 /dev/sdb rw,emergency_ro")
    every, own = make("mount"), make("mount", path="/local")
    every.neighbours = [every, own]
    assert brief(machine.run(every) + machine.run(own)) == WELL + READ_ONLY
    [finding] = machine.run(make("mount", path="/local", options="rw", alive=False))
    assert finding.message == "/local is mounted read-only, expected rw"


def test_a_check_of_a_read_only_bind_mount_hides_no_other_mount(machine):
    table(machine, "8:2 /local rw xfs /dev/sdb ro", "8:2 /srv/data ro xfs /dev/sdb ro")
    every = make("mount")
    every.neighbours = [every, make("mount", path="/srv/data", options="ro")]
    assert brief(machine.run(every)) == READ_ONLY


@pytest.mark.parametrize("forget", [False, True])
def test_a_failed_mount_of_fstab_does_not_pass_by_being_unmounted(machine, forget):
    table(machine, "8:1 / rw ext4 /dev/sda1 rw", "8:2 /local rw ext4 /dev/sdb rw,shutdown")
    machine.write("/etc/fstab", "/dev/sdb /local ext4 nofail")
    check = make("mount")
    machine.run(check)
    unmount(machine, "/local")
    check.cleared("mount:/local", forget=False)
    assert brief(machine.run(check)) == READ_ONLY and machine.run(check)[0].lost
    if forget:
        check.cleared("mount:/local", forget=True)
    else:
        table(machine, "8:2 /local rw ext4 /dev/sdb rw")
    assert [finding.outcome for finding in machine.run(check)] == ["pass"] and not check.notes.data


@pytest.mark.parametrize(
    ("on_error", "options", "outcome"),
    [("remount-ro", [], "fail"), ("continue", ["rw"], "fail"), ("continue", [], "warn")],
)
def test_errors_of_unknown_time(machine, on_error, options, outcome):
    table(machine, f"8:2 /local rw ext4 /dev/sdb rw,errors={on_error}")
    machine.write("/sys/fs/ext4/sdb/errors_count", "3")
    check = make("mount", path="/local", options=options)
    assert brief(machine.run(check)) == [f"{outcome} mount:/local mount-errors"]
    errors(machine, "sdb", 3, age=10**6)
    assert brief(machine.run(check)) == ["warn mount:/local mount-errors"]


def test_an_error_fails_in_its_own_boot_and_then_warns_until_fsck(machine):
    table(machine, "253:1 /local rw ext4 /dev/mapper/vg-local rw")
    machine.write("/sys/block/dm-1/dm/name", "vg-local\n")
    check = make("mount")
    errors(machine, "dm-1", 2, age=600)
    for each in (check, make("mount", path="/local", options="rw")):
        assert brief(machine.run(each)) == ["fail mount:/local mount-errors"]
    machine.reboot(uptime=60)
    assert brief(machine.run(check)) == ["warn mount:/local mount-errors"]
    errors(machine, "dm-1", 0, age=600)
    assert brief(machine.run(check)) == ["pass mount:/local"]


def test_a_device_is_known_by_its_number_and_missed_once_gone(machine):
    table(machine, "259:2 / rw ext4 /dev/root rw")
    machine.write("/sys/devices/disk/nvme0n1p2/ro", "0\n")
    link(machine, "/sys/dev/block/259:2", "/sys/devices/disk/nvme0n1p2")
    errors(machine, "nvme0n1p2", 1, age=10**6)
    check = make("mount")
    assert brief(machine.run(check)) == ["warn mount:/ mount-errors"]
    shutil.rmtree(machine.path("/sys/devices/disk"))
    assert machine.run(check)[0].message == "/ is mounted, but its device /dev/root is gone"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(errno.EIO, ["fail mount:/local mount-stale"]), (errno.EACCES, WELL), ("hang", ["unknown mount:/local"])],
)
def test_an_xfs_that_is_shut_down_refuses_stat(machine, monkeypatch, answer, expected):
    table(machine, "8:2 /local rw xfs /dev/sdb rw")
    file_systems(monkeypatch, machine, {"/local": answer})
    assert brief(machine.run(make("mount", timeout="1s" if answer == "hang" else "5s"))) == expected


def test_dead_fuse_mounts(machine, monkeypatch):
    mounts = {
        "/gcs": ("fuse.gcsfuse", "bucket", 0),
        "/s3": ("fuse", "mountpoint-s3", 0),
        "/pool": ("fuse.mergerfs", "a:b", 0),
        "/mnt/ann": ("fuse.rclone", "drive:", 1000),
        "/root/bucket": ("fuse.s3fs", "s3fs", 0),
        POD: ("fuse.gcsfuse", "bucket", 0),
        "/var/lib/kubelet/plugins/s3.csi.aws.com/mnt/1": ("fuse", "mountpoint-s3", 0),
        "/var/lib/lxcfs": ("fuse.lxcfs", "lxcfs", 0),
        "/var/lib/docker/plugins/1f/propagated-mount/data": ("fuse.rclone", "drive:", 0),
        "/var/lib/juicefs/volume/pvc-1": ("fuse.juicefs", "JuiceFS:data", 0),
        "/runtime-mnt/alluxio/default/data": ("fuse.alluxio-fuse", "alluxio-fuse", 0),
        "/var/lib/nydus/mnt": ("fuse.nydusfs", "rafs", 0),
        "/var/lib/sysboxfs/1f": ("fuse", "sysboxfs", 0),
        "/tmp/.mount_app": ("fuse.app", "app", 0),
    }
    for path, (kind, source, user) in mounts.items():
        mount(machine, path, kind, source, f"rw,user_id={user}")
    mount(machine, "/closed", "fuse.gcsfuse", "bucket", "rw,user_id=0")
    file_systems(monkeypatch, machine, dict.fromkeys(mounts, errno.ENOTCONN) | {"/closed": errno.EACCES})
    *dead, closed = machine.run(make("mount"))
    assert brief(dead) == [f"fail mount:{path} mount-stale" for path in ("/gcs", "/s3", "/pool")]
    assert [finding.shared for finding in dead] == [True, True, False]
    assert closed.outcome == "skip"
    for path in mounts:
        unmount(machine, path)
    assert brief(machine.run(make("mount"))) == ["skip mount:/closed", *WELL]  # a skip alone would clear nothing


def test_an_automounted_fuse_mount_is_asked_so_seldom_that_it_can_expire(machine, monkeypatch):
    mount(machine, "/cvmfs", "autofs", "auto.cvmfs", "rw,indirect")
    mount(machine, "/cvmfs/soft", "fuse", "cvmfs2", "ro,user_id=0")
    check = make("mount")
    assert brief(machine.run(check)) == ["pass mount:/cvmfs/soft"]
    file_systems(monkeypatch, machine, {"/cvmfs/soft": errno.ENOTCONN})
    assert brief(machine.run(check)) == WELL
    machine.time += 1200
    assert brief(machine.run(check) + machine.run(check)) == ["fail mount:/cvmfs/soft mount-stale"] * 2
    unmount(machine, "/cvmfs/soft")
    assert brief(machine.run(check)) == WELL


@pytest.mark.parametrize(
    ("options", "codes"), [({}, ["mount-read-only"]), ({"options": "rw"}, ["mount-options", "mount-read-only"])]
)
def test_a_stopped_file_system_is_named_as_such_and_not_written_to(machine, options, codes):
    table(machine, "8:2 /local rw ext4 /dev/sdb ro")
    assert [each.code for each in machine.run(make("mount", path="/local", write=True, **options))] == codes
