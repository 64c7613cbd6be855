"""One file of 28 read-only lines: NHC, against the agent behind `gate --fresh`, and `nodevet nhc` with no agent.

CPU counts the client, the agent and all their children. They take turns. Give an NHC checkout as NHC=PATH, and a
file of your own as NHC_CONF=PATH.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from harness import ENV, Figure
from idle import cpu_seconds

ROUNDS = 30
MORE = 2000


def typical():
    """Like a site's, but true of this machine."""
    memory = re.search(r"MemTotal:\s+(\d+)", Path("/proc/meminfo").read_text())[1]
    checks = f"""hw_cpuinfo
        hw_physmem {memory} {memory} 5%
        hw_swap 0 1t 3%
        hw_physmem_free 64MB
        hw_mem_free 64mb
        hw_eth lo
        fs_mount_rw -f /
        fs_mount_rw -t proc -f /proc
        fs_mount -t sysfs -f /sys
        fs_mount_rw -t '/tmpfs$/' -f /dev
        fs_mount_rw -t tmpfs -f /dev/shm
        fs_mount_rw -t devpts -s '/(none|devpts)/' -f /dev/pts
        fs_free / 100MB
        fs_used /dev 90%
        fs_ifree / 1k
        fs_iused /dev 98%
        file_test -r -w -x -d -k /tmp /var/tmp
        file_test -r -s /etc/passwd /etc/group
        file_test -c -r -w /dev/null /dev/zero
        file_contents /etc/passwd '/^root:/' '!/^toor:/'
        file_stat -m 0666 -u 0 -g 0 /dev/null
        ps_service -m '/python/' python
        ps_service -m '/.*/' init
        ps_daemon python
        ps_blacklist no-such-miner
        ps_physmem 95%
        ps_loadavg 500 400 300
        cmd_output -t 5 -m Linux uname -s"""
    return "".join(f"* || check_{line.strip()}\n" for line in checks.splitlines())


def cpu_ms(command):
    """With every child that it waited for. NHC signals its process group, so it gets one of its own."""
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, ENV, setsid=True), 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return (usage.ru_utime + usage.ru_stime) * 1000


@contextlib.contextmanager
def crowd(count):
    sleepers = [subprocess.Popen(["sleep", "3600"]) for _ in range(count)]
    try:
        yield
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()


def measure(installation):
    folder, checkout = Path(tempfile.mkdtemp(dir=installation.folder)), os.environ.get("NHC")
    (file := folder / "bench.conf").write_text(
        Path(own).read_text() if (own := os.environ.get("NHC_CONF")) else typical()
    )
    file.chmod(0o644)
    same = ["-D", str(folder), "-c", str(file), "-l", str(folder / "log"), "MARK_OFFLINE=0"]
    config = f'default_checks = false\n[checks.nhc]\nkind = "nhc"\npath = "{file}"\nevery = "1h"\n'
    for more, share in ((0, 0.25), (MORE, 0.1)):
        with crowd(more), installation.agent(config) as agent:
            agent.wait_until_work_may_start()
            commands = {"gate": [installation.nodevet, "gate", "--fresh", "--endpoint", agent.socket]}
            commands["alone"] = [installation.nodevet, "nhc", *same]
            commands |= (
                {"NHC": ["/bin/bash", f"{checkout}/nhc", *same, f"INCDIR={checkout}/scripts"]} if checkout else {}
            )
            times, before = {name: [] for name in commands}, cpu_seconds(agent)
            for _ in range(ROUNDS):
                for name, command in commands.items():
                    times[name].append(cpu_ms(command))
                time.sleep(0.3)
            inside, checks = (cpu_seconds(agent) - before) * 1000 / ROUNDS, agent.verdict()["checks"]
        if bad := [check for check in checks if check["outcome"] != "pass"]:
            sys.exit(f"every line must pass in the agent: {bad}")
        fresh, alone = mean(times["gate"]) + inside, mean(times["alone"])
        yield Figure(f"{len(checks)} lines, {more} more processes: gate --fresh", fresh, "ms")
        yield Figure("  of that, the agent and its children", inside, "ms")
        yield Figure("  nodevet nhc", alone, "ms")
        if checkout:
            yield Figure("  NHC", theirs := mean(times["NHC"]), "ms")
            yield Figure("  gate --fresh against NHC", fresh / theirs, "times", at_most=share)
            yield Figure("  nodevet nhc against NHC", alone / theirs, "times", at_most=1)
