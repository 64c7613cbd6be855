"""The idle agent and its children over five minutes, with the default checks and five mounts.

The kernel's PSS falls when other processes, such as this one, map the same libraries. So the target is held against
what PSS would be if nothing else ran: each page that the agent or a child has resident, counted whole and once.
"""

import contextlib
import os
import re
import sys
import time
from array import array
from pathlib import Path

from harness import Figure

SECONDS = 300
SAMPLE_EVERY = 0.1
MOUNTS = ("/", "/home", "/tmp", "/var", "/boot", "/run", "/dev/shm", "/dev", "/sys", "/proc", "/dev/pts")
PAGE = os.sysconf("SC_PAGE_SIZE")
PRESENT, FROM_FILE = 1 << 63, 1 << 61  # in /proc/PID/pagemap


def family(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def cpu_seconds(agent):
    """The CPU time of the agent and its children, also those that have exited."""
    while True:
        with contextlib.suppress(OSError):  # a child or thread has just ended
            return sum(map(process_cpu_seconds, family(agent.process.pid)))
        if agent.process.poll() is not None:
            sys.exit("the agent has ended")


def process_cpu_seconds(pid):
    # The process's own clock, as clock_getcpuclockid(3) names it: the ticks in /proc are too coarse for an idle agent.
    own = time.clock_gettime(~pid << 3 | 2)
    exited_children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return own + sum(map(int, exited_children)) / os.sysconf("SC_CLK_TCK")


def kernel_mib(pids):
    """PSS and RSS."""
    text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return [sum(map(int, re.findall(rf"^{key}: +(\d+)", text, re.M))) / 1024 for key in ("Pss", "Rss")]


def resident_pages(pid):
    """Names each page so that two processes that share it through a file agree."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, device, inode, *_ = line.split()
            first, end = (int(address, 16) // PAGE for address in span.split("-"))
            if line.endswith("[vsyscall]"):  # outside the address space that pagemap covers
                continue
            start = int(offset, 16) // PAGE
            for n, entry in enumerate(array("Q", os.pread(pagemap.fileno(), (end - first) * 8, first * 8))):
                if entry & PRESENT:
                    yield (device, inode, start + n) if entry & FROM_FILE and inode != "0" else (pid, first + n)


def samples(agent, every=SAMPLE_EVERY):
    """Unshared PSS, the kernel's PSS, RSS and the number of processes."""
    end, seen, alone = time.monotonic() + SECONDS, None, 0
    while time.monotonic() < end:
        if agent.process.poll() is not None:
            sys.exit("the agent has ended")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a child or thread has just ended
            pids = family(agent.process.pid)
            pss, rss = kernel_mib(pids)
            if (pids, rss) != seen:
                alone = len({page for pid in pids for page in resident_pages(pid)}) * PAGE / 2**20
                seen = pids, rss
            yield alone, pss, rss, len(pids)
        time.sleep(every)


@contextlib.contextmanager
def idle_agent(installation):
    """An agent that is ready, and whose five mounts must pass in the end."""
    mounts = {f"mount-{n}": path for n, path in enumerate([*filter(os.path.ismount, MOUNTS)][:5])}
    checks = "".join(f'[checks.{name}]\nkind = "mount"\npath = "{path}"\n' for name, path in mounts.items())
    with installation.agent(checks) as agent:
        agent.wait_until_work_may_start()
        yield agent
        outcomes = {check["name"]: check["outcome"] for check in agent.verdict()["checks"]}
    if [outcomes[name] for name in mounts] != ["pass"] * 5:
        sys.exit(f"five mounts must pass: {mounts} gave {outcomes}")


def measure(installation):
    with idle_agent(installation) as agent:
        began, at_start = time.monotonic(), cpu_seconds(agent)
        alone, pss, rss, processes = map(max, zip(*samples(agent), strict=True))
        cores = (cpu_seconds(agent) - at_start) / (time.monotonic() - began)
        checks = agent.verdict()["checks"]
    yield Figure("checks", len(checks))
    yield Figure("processes on the machine", len(list(Path("/proc").glob("[0-9]*"))))
    yield Figure("most processes of the agent", processes)
    yield Figure("CPU to start, before the five minutes", at_start, "s")
    yield Figure("peak RSS, summed", rss, "MiB")
    yield Figure("peak PSS, as the kernel shares it out now", pss, "MiB")
    yield Figure("peak PSS, if nothing else shared its pages", alone, "MiB", at_most=50)
    yield Figure("CPU", cores, "cores", at_most=0.002)
