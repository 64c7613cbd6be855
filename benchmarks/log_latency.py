"""From a line in a followed text log to the verdict on a client's stream; then a storm of identical Xids.

Each line opens a new fault, so the time includes its commit to disk. The client is ours, in this process.
Between lines it times a bare write to that disk, which shows how much of a slow line is the disk's.
"""

import os
import random
import statistics
import subprocess
import time

from harness import ENV, Figure

from nodevet.api.client import Client

LINES = 3000
STORM = 100_000
XID = "kernel: NVRM: Xid (PCI:0000:{:02x}:00): {}, pid=1, name=train, an error\n"


def measure(installation):
    path = installation.folder / "kern.log"
    path.touch()
    checks = f'[checks.kernel]\nkind = "kernel_log"\npath = "{path}"\n'
    with installation.agent(checks) as agent, Client(agent.socket) as client, path.open("a", buffering=1) as log:
        agent.wait_until_work_may_start()
        verdicts, chance, times = client.watch(), random.Random(1), []
        syncs = []
        for n in range(LINES):
            time.sleep(chance.uniform(0.02, 0.06))
            began = time.perf_counter()
            log.write(line(n % 200, 79))
            next(verdict for verdict in verdicts if verdict.state == "unhealthy")
            times.append((time.perf_counter() - began) * 1000)
            client.clear("xid-79")
            next(verdict for verdict in verdicts if verdict.state != "unhealthy")
            syncs.append(time_sync(installation.folder / "control"))
        yield Figure(f"line to verdict, median of {LINES}", statistics.median(times), "ms")
        yield Figure("line to verdict, p99", statistics.quantiles(times, n=100)[98], "ms", at_most=25)
        yield Figure("line to verdict, slowest", max(times), "ms")
        yield Figure("lines that took over 50 ms", sum(each > 50 for each in times))
        yield Figure("a bare write and sync, median", statistics.median(syncs), "ms")
        yield Figure("a bare write and sync, slowest", max(syncs), "ms")

        events, gates, began = len(list(client.history())), [], time.perf_counter()
        log.write(line(1, 48) * STORM + line(2, 79))
        while not any(fault.code == "xid-79" for fault in client.verdict().faults):  # the storm has been read
            asked = time.perf_counter()
            gate = subprocess.run(
                [installation.nodevet, "gate", "--endpoint", agent.socket], env=ENV, capture_output=True
            )
            gates.append((time.perf_counter() - asked, gate.returncode))
        yield Figure(f"storm of {STORM:,} Xids, read in", time.perf_counter() - began, "s")
        yield Figure("its faults", sum(fault.code == "xid-48" for fault in client.verdict().faults), at_most=1)
        yield Figure("its events", len(list(client.history())) - events - 1, at_most=10)
        yield Figure(f"slowest of {len(gates)} gates meanwhile", max(took for took, _ in gates) * 1000, "ms")
        yield Figure("gates with no answer", sum(status > 1 for _, status in gates), at_most=0)


def time_sync(path):
    with path.open("ab", buffering=0) as file:
        began = time.perf_counter()
        file.write(bytes(4096))
        os.fsync(file.fileno())
        return (time.perf_counter() - began) * 1000


def line(bus, xid):
    return time.strftime("%b %d %H:%M:%S gpu017 ") + XID.format(bus, xid)
