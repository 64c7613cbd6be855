"""Puts parts into a `Machine`, laid out as the kernel does, and stands in for what a test can't have."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from nodevet.host import probe_child, probe_pool

GIB = 1 << 30
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def state_of(pid):
    """Empty once the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return ""


def script(path, body):
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def fill(machine, folder, files):
    for name, text in files.items():
        if text is not None:
            machine.write(f"{folder}/{name}", f"{text}\n")


def link(machine, path, target):
    path = machine.path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(machine.path(target), path.parent))


def unplug(machine, path):
    shutil.rmtree(machine.path(path).resolve())
    machine.path(path).unlink()


def block(machine, path):
    """Makes reading this file hang."""
    machine.path(path).unlink(missing_ok=True)
    os.mkfifo(machine.path(path))


def mount(machine, path, kind="ext4", source="/dev/sdb1", options="rw"):
    if not machine.path(path).exists():
        machine.path(path).mkdir(parents=True)
    table = machine.path("/proc/self/mountinfo").read_text()
    number, escaped = len(table.splitlines()) + 1, path.replace(" ", r"\040")
    line = f"{number} 1 0:{number} / {escaped} {options[:2]} shared:1 - {kind} {source} {options}\n"
    machine.write("/proc/self/mountinfo", table + line)


def unmount(machine, path):
    lines = machine.path("/proc/self/mountinfo").read_text().splitlines(keepends=True)
    machine.write("/proc/self/mountinfo", "".join(line for line in lines if line.split()[4] != path))


def file_systems(monkeypatch, machine, answers):
    """Has the probe child's system calls on these paths "hang", raise an errno, or give a `space`."""
    code = f"""
import os, runpy, signal
answers = { {str(machine.path(path)): answer for path, answer in answers.items()}!r}
def stand_in(real):
    def call(path, *more):
        answer = answers.get(path, answers.get(os.path.dirname(path) + "/*"))
        if answer == "hang":
            signal.pause()
        if isinstance(answer, int):
            raise OSError(answer, os.strerror(answer), path)
        return os.statvfs_result(answer) if answer and real.__name__ == "statvfs" else real(path, *more)
    return call
os.statvfs, os.stat, os.open = map(stand_in, (os.statvfs, os.stat, os.open))
runpy.run_path({probe_child.__file__!r}, run_name="__main__")
"""
    monkeypatch.setattr(probe_pool, "_COMMAND", (sys.executable, "-I", "-S", "-c", code, probe_pool.PROTOCOL))


def space(total=100 * GIB, free=50 * GIB, inodes=1000, free_inodes=500):
    return 4096, 4096, total // 4096, free // 4096, free // 4096, inodes, free_inodes, free_inodes, 0, 255


def memory(machine, total=64 * GIB, available=32 * GIB, swap=0, swap_free=0):
    sizes = {"MemTotal": total, "MemFree": 0, "MemAvailable": available, "SwapTotal": swap, "SwapFree": swap_free}
    lines = [f"{name}: {int(size) // 1024:>12} kB\n" for name, size in sizes.items() if size is not None]
    machine.write("/proc/meminfo", "".join(lines) + "HugePages_Total:       0\n")


def edac(machine, name="mc0", corrected=0, uncorrected=0):
    fill(machine, f"/sys/devices/system/edac/mc/{name}", {"ce_count": corrected, "ue_count": uncorrected})


def cpus(machine, sockets, cores, threads):
    fill(machine, "/sys/devices/system/cpu", {"online": f"0-{threads - 1}", "cpufreq/boost": 1})
    for cpu in range(threads):
        core = cpu % cores
        files = {
            "online": 1 if cpu else None,
            "topology/physical_package_id": core * sockets // cores,
            "topology/thread_siblings_list": ",".join(map(str, range(core, threads, cores))),
        }
        fill(machine, f"/sys/devices/system/cpu/cpu{cpu}", files)


def task(machine, pid, name, state="S", *, title="", uid=0, started=100, switches=7, flags=0, threads=1, of=None):
    folder = f"/proc/{of}/task/{pid}" if of else f"/proc/{pid}"
    files = {
        "stat": f"{pid} ({name[:15]}) {state} 1 1 1 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 {threads} 0 {started} 0 0",
        "status": f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}\nvoluntary_ctxt_switches:\t{switches}\n"
        "nonvoluntary_ctxt_switches:\t3",
    }
    fill(machine, folder, files)
    machine.write(f"{folder}/cmdline", f"{title or name}\0")
    machine.write(f"{folder}/wchan", "rpc_wait_bit_killable")


def interface(machine, name, state="up", speed=25000, parent="pci0000:00/0000:00:03.0", more=()):
    folder = f"/sys/devices/{parent}/net/{name}"
    files = {"type": 1, "operstate": state, "speed": speed, "uevent": f"INTERFACE={name}", **dict(more)}
    fill(machine, folder, files)
    link(machine, f"/sys/class/net/{name}", folder)


def ib_port(machine, device="mlx5_0", port=1, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", parent="pci0", **counters):
    folder = f"/sys/devices/{parent}/infiniband/{device}"
    files = {"state": state, "phys_state": "2: Polling" if state == "1: DOWN" else "5: LinkUp", "rate": rate}
    files |= {f"counters/{name}": value for name, value in counters.items()}
    fill(machine, f"{folder}/ports/{port}", files)
    link(machine, f"/sys/class/infiniband/{device}", folder)


def pci(machine, address="0000:3b:00.0", id="10de:2330", kind="030200", lanes=(16, 16, 16), errors=(0, 0, 0), more=()):
    """`lanes`: now, its own maximum, its port's. `errors`: corrected, non-fatal, fatal."""
    port = f"/sys/devices/pci0000:00/0000:00:{address[5:7]}.0"
    files = {"vendor": f"0x{id[:4]}", "device": f"0x{id[5:]}", "class": f"0x{kind}", "power/runtime_status": "active"}
    files |= {"current_link_width": lanes[0], "max_link_width": lanes[1]}
    for name, total, count in zip(
        ("correctable", "nonfatal", "fatal"), ("COR", "NONFATAL", "FATAL"), errors, strict=True
    ):
        files[f"aer_dev_{name}"] = f"Undefined 0\nTLP {count}\nTOTAL_ERR_{total} {count}"
    fill(machine, port, {"max_link_width": lanes[2]})
    fill(machine, f"{port}/{address}", files | dict(more))
    link(machine, f"/sys/bus/pci/devices/{address}", f"{port}/{address}")


def cluster_node(machine):
    memory(machine, total=503.5 * GIB, swap=8 * GIB - 4096, swap_free=GIB)
    cpus(machine, 2, 4, 8)
    edac(machine, corrected=5000, uncorrected=1)  # from long ago
    machine.write("/proc/loadavg", "8.10 8.00 7.90 9/900 4000\n")
    for pid, name in enumerate(["systemd", "sshd", "slurmd", "nvidia-persistenced", "python"], 1):
        task(machine, pid, name)
    task(machine, 9, "munged", uid=990)
    mount(machine, "/scratch", "lustre", "10.0.0.1@o2ib:/scratch")
    interface(machine, "eno1")
    interface(machine, "eno2", "down", -1)
    ib_port(machine, "mlx5_0", symbol_error=900, link_downed=9)
    ib_port(machine, "mlx5_1", state="1: DOWN", rate="10 Gb/sec (4X SDR)")
    pci(machine, "0000:3b:00.0")
    pci(machine, "0000:5e:00.0", errors=(9000, 1, 0))
    pci(machine, "0000:02:00.0", "1a03:2000", "030000", (1, 1, 1))
