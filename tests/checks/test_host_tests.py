"""The tests of processors, memory and drives. Their workers really run, on this machine, under a made-up /sys."""

import asyncio
import contextlib
import errno
import os
import sys
from pathlib import Path

import pytest
from checks.parts import GIB, cluster_node, fill, link
from machine import brief, make

from nodevet.checks.cpu_speed import plan as cpu_plan
from nodevet.checks.drive_speed import plan as drive_plan
from nodevet.checks.memory_speed import plan as memory_plan
from nodevet.host import Host, limits, load_runner, loads
from nodevet.host.load_runner import WorkerResult
from nodevet.host.workload import Workload
from nodevet.model import ComparedMeasurement
from nodevet.policy import outliers

MIB = 1 << 20
CPUS = sorted(os.sched_getaffinity(0))[:2]
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def node(machine, monkeypatch):
    """A made-up root that passes for this machine's, with its limits, and loads that are short."""
    machine.write("/proc/sys/kernel/random/boot_id", Path("/proc/sys/kernel/random/boot_id").read_text())
    machine.write("/proc/meminfo", f"MemAvailable: {512 * GIB // 1024} kB\n")
    monkeypatch.setattr(limits, "OWN_ROOT", machine.root)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(CPUS))
    for plan in (cpu_plan, memory_plan, drive_plan):
        monkeypatch.setattr(plan, "SECONDS", 0.05)
    monkeypatch.setattr(memory_plan, "SMALLEST_WANTED", 8 * MIB)
    return machine


@pytest.fixture
def inject(monkeypatch):
    """Runs some code in the load's process first. There, `on(cpu)` says whether a worker is pinned to that CPU."""

    def install(code):
        before = "import os, runpy, signal, time\non = lambda cpu: os.sched_getaffinity(0) == {cpu}"
        after = f"runpy.run_path({loads.LAUNCHER[-1]!r}, run_name='__main__')"
        monkeypatch.setattr(loads, "LAUNCHER", (sys.executable, "-IS", "-c", f"{before}\n{code}\n{after}"))

    return install


def on_host(machine, function, **workload):
    async def main():
        with contextlib.closing(Host(machine.root)) as host:
            host.workload = Workload(**workload)
            return await function(host.within(60))

    return asyncio.run(main())


def speeds(findings, name):
    return {each.subject: m for each in findings for m in each.measurements if m.name == name}


def suspects(findings):
    place = {"node": "n", "check": "c", "time": None}
    placed = [
        ComparedMeasurement(**{name: getattr(m, name) for name in m.__struct_fields__}, subject=each.subject, **place)
        for each in findings
        for m in each.measurements
    ]
    return {each.subject for each in outliers.compare(placed) if outliers.is_bad(each)}


def numa_node(machine, number, cpus, free=64 * GIB, total=128 * GIB, cache=MIB):
    sizes = f"Node {number} MemTotal: {total // 1024} kB\nNode {number} MemFree: {free // 1024} kB"
    listed = ",".join(map(str, cpus))
    fill(machine, f"/sys/devices/system/node/node{number}", {"cpulist": listed, "meminfo": sizes})
    for cpu in cpus:
        files = {"size": f"{cache // 1024}K", "shared_cpu_list": listed}
        fill(machine, f"/sys/devices/system/cpu/cpu{cpu}/cache/index3", files)


def server(machine, monkeypatch, cores):
    """Two sockets, each a NUMA node, with two threads on each core."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2 * cores)))
    for cpu in range(2 * cores):
        core = cpu % cores
        files = {"physical_package_id": 2 * core // cores, "thread_siblings_list": f"{core},{core + cores}"}
        fill(machine, f"/sys/devices/system/cpu/cpu{cpu}/topology", files)
    for number in (0, 1):
        numa_node(machine, number, range(number * cores // 2, (number + 1) * cores // 2), cache=384 * MIB)


@pytest.mark.parametrize("kind", ["cpu_speed", "memory_speed", "drive_speed"])
def test_another_machines_root_is_skipped(machine, kind):
    cluster_node(machine)
    assert brief(machine.run(make(kind))) == ["skip node"]
    assert on_host(machine, make(kind).planned_seconds) == 0


@needs_two_cpus
def test_a_slowed_core_is_measured_slower(node, inject):
    delay = f"on({CPUS[1]}) and sum(range(10**6))"
    inject(f"import zlib\nreal = zlib.crc32\nzlib.crc32 = lambda data: ({delay}, real(data))[1]")
    findings = node.run(make("cpu_speed"))
    assert brief(findings) == [f"pass cpu:{CPUS[0]}", f"pass cpu:{CPUS[1]}", "pass socket:0"]
    good, slow, _ = speeds(findings, "integer").values()
    assert slow.value < good.value * (1 - good.tolerance) and slow.setup == good.setup and "Python 3." in good.setup
    assert len(speeds(findings, "floating_point")) == 3


@needs_two_cpus
@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("math.nextafter(real(x), 2)", "fail cpu:{} wrong-answer", "floating-point arithmetic gave"),
        ("os.kill(os.getpid(), 9)", "unknown cpu:{}", "ended by signal 9"),
    ],
)
def test_a_core_that_goes_wrong_is_named(node, inject, fault, verdict, words):
    inject(f"import math\nreal = math.sqrt\nmath.sqrt = lambda x: {fault} if x > 0.97 and on({CPUS[1]}) else real(x)")
    findings = node.run(make("cpu_speed"))
    assert brief(findings) == [verdict.format(CPUS[1]), f"pass cpu:{CPUS[0]}", "pass socket:0"]
    assert words in findings[0].message


def test_one_slow_core_of_192_is_an_outlier_and_is_shown_again_when_it_has_recovered(node, monkeypatch):
    server(node, monkeypatch, 192)
    plan = on_host(node, make("cpu_speed").plan)
    (cores,) = plan.waves
    assert [core.cpu for core in cores] == list(range(192))

    def judge(slow):
        return plan.judge(
            {c: WorkerResult(speeds={"integer": 600 if c.cpu == slow else 1000 + c.cpu % 9}) for c in cores}
        )

    assert len(judge(None)) == 10 and not suspects(judge(None))
    assert suspects(judge(101)) == {"cpu:101"}
    assert speeds(judge(None), "integer")["cpu:101"].value > 1000


def test_small_cores_are_not_compared_with_large_ones(node, monkeypatch):
    server(node, monkeypatch, 16)
    fill(node, "/sys/devices/cpu_atom", {"cpus": "12-15"})
    plan = on_host(node, make("cpu_speed").plan)
    findings = plan.judge({c: WorkerResult(speeds={"integer": 400 if c.cpu > 11 else 1000}) for c in plan.waves[0]})
    assert "cpu:15" in speeds(findings, "integer") and not suspects(findings)


def test_speeds_are_compared_loosely_when_shared_and_not_at_all_on_a_laptop(node):
    def measure(**result):
        plan = on_host(node, make("cpu_speed").plan)
        return plan.judge({plan.waves[0][0]: WorkerResult(speeds={"integer": 1}, **result)})[0].measurements[0]

    assert (measure().tolerance, measure(crowded=True).tolerance) == (0.25, 0.6)
    node.write("/proc/cpuinfo", "model name\t: Xeon\nflags\t\t: fpu hypervisor avx\n")
    assert (measure().tolerance, measure().better) == (0.6, "higher")
    node.write("/sys/class/power_supply/BAT0/type", "Battery")
    assert measure().better is None


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/pod/agent",
            {
                "pod/memory.max": GIB,
                "pod/agent/memory.max": "max",
                "pod/memory.current": 512 * MIB,
                "pod/cpu.max": "400000 100000",
            },
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": 512 * MIB,
                "cpu/cpu.cfs_quota_us": 400000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_the_loads_stay_within_a_cgroups_limits(node, monkeypatch, cgroup, files):
    server(node, monkeypatch, 16)
    free = on_host(node, make("memory_speed").plan).loads
    assert [(len(each.cpus), each.size * len(each.cpus), each.is_beyond_cache) for each in free] == [
        (8, 3 * GIB, True)
    ] * 2
    node.write("/proc/self/cgroup", cgroup)
    fill(node, "/sys/fs/cgroup", files)
    tight = on_host(node, make("memory_speed").plan).loads
    assert [(len(each.cpus), each.is_beyond_cache) for each in tight] == [(2, False)] * 2
    assert sum(each.size * len(each.cpus) for each in tight) <= 256 * MIB
    assert [len(wave) for wave in on_host(node, make("cpu_speed").plan).waves] == [4] * 4


def test_only_numa_nodes_with_our_cpus_and_memory_are_loaded(node):
    numa_node(node, 0, CPUS)
    numa_node(node, 1, [])  # CXL
    numa_node(node, 2, [], total=0)
    findings = node.run(make("memory_speed"))
    assert brief(findings) == ["pass numa:0", "skip numa:1"]
    if "another NUMA node" not in findings[0].message:  # the made-up topology need not be this machine's
        assert [(m.name, m.unit, m.value > 0) for m in findings[0].measurements] == [
            ("memory_copy", "GB/s", True),
            ("memory_read", "GB/s", True),
        ]
    numa_node(node, 0, CPUS, free=MIB)
    assert brief(node.run(make("memory_speed"))) == ["skip numa:0", "skip numa:1"]
    assert on_host(node, make("memory_speed").planned_seconds) == 0


@needs_two_cpus
def test_a_flipped_bit_names_its_numa_node(node, inject):
    numa_node(node, 0, CPUS[:1])
    numa_node(node, 1, CPUS[1:])
    inject(f"""
import ctypes
real = ctypes.memmove
def memmove(target, source, size):
    real(target, source, size)
    if on({CPUS[1]}) and isinstance(source, int):
        ctypes.c_ubyte.from_address(target + size - 1).value ^= 4
ctypes.memmove = memmove""")
    findings = node.run(make("memory_speed"))
    assert brief(findings) == ["pass numa:0", "fail numa:1 wrong-answer"] and "a byte is 0x" in findings[1].message


def test_a_preflight_gets_two_seconds_and_a_burn_in_its_time(node):
    nvme(node, 0)
    checks = [make(kind) for kind in ("cpu_speed", "memory_speed", "drive_speed")]
    cpu, memory, drive = (on_host(node, check.planned_seconds, brief=True) for check in checks)
    assert cpu + memory < 2 and cpu and memory and not drive
    assert all(on_host(node, check.planned_seconds, sustain=100) > 100 for check in checks[:2])


def nvme(machine, number, data=None, model="KIOXIA KCD8", state="live"):
    """A drive. With `data`, we may read it, and a file stands in for its block device."""
    name, folder = f"nvme{number}n1", f"/sys/devices/pci0/nvme/nvme{number}"
    fill(machine, folder, {"state": state, "model": model, "serial": f"S{number}", "transport": "pcie"})
    fill(machine, f"{folder}/{name}", {"size": 2 << 30, "queue/rotational": 0, f"{name}p1/partition": 1})
    link(machine, f"/sys/class/nvme/nvme{number}", folder)
    link(machine, f"/sys/block/{name}", f"{folder}/{name}")
    link(machine, f"/sys/dev/block/259:{number}", f"{folder}/{name}/{name}p1")
    if data is not None:
        machine.write(f"/dev/{name}", "")
        machine.path(f"/dev/{name}").write_bytes(data)


def mount_on(machine, path, device, kind="xfs", options="rw"):
    machine.path(path).mkdir(parents=True, exist_ok=True)
    table = machine.path("/proc/self/mountinfo").read_text()
    machine.write("/proc/self/mountinfo", f"{table}9 1 {device} / {path} {options} - {kind} source {options}\n")


@pytest.fixture
def disks(node, tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder takes no direct I/O")
    if (space := os.statvfs(tmp_path)).f_bavail * space.f_frsize < 2 * GIB:
        pytest.skip("the temporary folder is nearly full")
    return node


def test_devices_are_only_read_and_a_virtual_ones_speed_is_not_compared(disks):
    data = os.urandom(MIB) * 33
    nvme(disks, 0, data)
    nvme(disks, 1, bytes(2 * MIB))
    nvme(disks, 2, bytes(2 * MIB), model="Amazon Elastic Block Store")
    nvme(disks, 3, state="dead")
    nvme(disks, 4, bytes(MIB))
    findings = disks.run(make("drive_speed", exclude=["nvme4"]))
    assert sorted(brief(findings)) == [f"{'pass' if n < 3 else 'skip'} disk:nvme{n}" for n in range(5)]
    used, blank, virtual = speeds(findings, "drive_read").values()
    assert used.setup in (f"KIOXIA KCD8, 1 TiB, device, {kind} blocks" for kind in ("written", "blank"))
    assert (blank.setup, blank.better, virtual.better) == ("KIOXIA KCD8, 1 TiB, device, blank blocks", "higher", None)
    assert (findings[0].device.uuid, findings[0].device.product, findings[2].device) == ("S0", "KIOXIA KCD8", None)
    assert disks.path("/dev/nvme0n1").read_bytes() == data


def test_without_the_device_a_file_is_written_on_a_local_file_system_only(disks):
    for number in range(4):
        nvme(disks, number)
    mount_on(disks, "/scratch", "259:0")
    mount_on(disks, "/old", "259:1", options="ro")
    mount_on(disks, "/net", "259:1", "nfs4")
    mount_on(disks, "/merged", "259:1", "overlay")
    mount_on(disks, "/raid", "9:0")
    link(disks, "/sys/dev/block/9:0", "/sys/devices/virtual/block/md0")
    link(disks, "/sys/block/md0", "/sys/devices/virtual/block/md0")
    fill(disks, "/sys/devices/virtual/block/md0", {"size": 4 << 30})
    for name in ("nvme2", "nvme3"):
        partition = f"/sys/devices/pci0/nvme/{name}/{name}n1/{name}n1p1"
        link(disks, f"/sys/devices/virtual/block/md0/slaves/{name}n1p1", partition)
    findings = disks.run(make("drive_speed"))
    assert sorted(brief(findings)) == ["pass disk:md0", "pass disk:nvme0", *(f"skip disk:nvme{n}" for n in (1, 2, 3))]
    assert set(speeds(findings, "drive_write")) == {"disk:nvme0", "disk:md0"}
    assert not any(disks.path("/scratch").iterdir())


def raising(name, number):
    return f"def fail(*_): raise OSError({number}, os.strerror({number}))\nos.{name} = fail"


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        (raising("preadv", errno.EIO), "fail disk:nvme0 io-error"),
        (raising("fdatasync", errno.EIO), "fail disk:nvme0 io-error"),
        (raising("pwrite", errno.ENOSPC), "skip disk:nvme0"),
        (raising("pwrite", errno.EDQUOT), "skip disk:nvme0"),
        (
            "real = os.pwrite\nos.pwrite = lambda file, data, at: real(file, data, at + 4096)",
            "fail disk:nvme0 wrong-answer",
        ),
    ],
    ids=["read", "sync", "full", "quota", "misplaced"],
)
def test_an_error_or_wrong_data_fails_and_a_full_disk_does_not(disks, inject, code, verdict):
    nvme(disks, 0)
    mount_on(disks, "/scratch", "259:0")
    inject(code)
    assert brief(disks.run(make("drive_speed"))) == [verdict]


def test_a_worker_has_hung_only_if_it_began_and_had_its_time(node, monkeypatch):
    nvme(node, 0, bytes(MIB))
    monkeypatch.setattr(load_runner, "PATIENCE", 0.3)
    started = '{"worker": 0, "started": true}'
    monkeypatch.setattr(loads, "LAUNCHER", ("/bin/sh", "-c", f"echo '{started}'; exec sleep 60"))
    while (found := brief(node.run(make("drive_speed")))) == ["unknown disk:nvme0"] and load_runner.PATIENCE < 9:
        load_runner.PATIENCE *= 3  # this machine is too busy to start it in time
    assert found == ["fail disk:nvme0 hung"]
    monkeypatch.setattr(load_runner, "PATIENCE", 0.1)
    monkeypatch.setattr(loads, "LAUNCHER", ("/bin/sh", "-c", "exec sleep 60"))
    assert brief(node.run(make("drive_speed"))) == ["unknown disk:nvme0"]


def test_a_drive_with_a_bad_drives_name_is_not_shown_as_its_replacement(node):
    nvme(node, 0, state="resetting")
    check, watcher = make("drive_speed"), make("drive")
    watcher.notes.data["problems"] = {"S9": ["nvme0", "drive-failing", "/scratch", True]}
    check.neighbours.append(watcher)
    assert node.run(check)[0].device.uuid == ""
