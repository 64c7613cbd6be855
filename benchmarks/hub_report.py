"""A report over 90 days of 10,000 nodes, on one core and SQLite, from a history as a hub of 0.1.0 stores it.

Each node has 8 GPUs, a fault about every 10 days, a warning as often, two maintenances with a reboot, and 300 jobs.
Half of the faults end with a reboot, in which the node falls silent. The hub has no index when it starts.
While reports run, another client asks the hub a question and gives it something to write, in turn.
"""

import os
import random
import re
import subprocess
import tempfile
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import msgspec
from harness import ENV, Figure
from idle import process_cpu_seconds

from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import NodeEvent, OperatorRequest
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.api.report import FleetReport
from nodevet.hub.records import NodeRecord
from nodevet.hub.storage import Database, tables
from nodevet.model import Gpu, Verdict, format_utc

NODES = int(os.environ.get("NODES", "10000").split(",")[-1])
JOBS = int(os.environ.get("JOBS", "300"))  # on each node
DAY, DAYS = 86400, 90
GPUS = tuple(Gpu(f"gpu:0000:{number:02x}:00", "healthy") for number in range(8))
MAINTENANCE_DAYS = 20, 65


def action(code, message="", **more):
    return {"type": "action", "code": code, "message": message or code} | more


def reboot(start):
    yield start + 60, action("silent", "no heartbeat for 60s")
    for second, code in enumerate(("boot", "started", "heard", "hub-reached", "first-pass")):
        yield start + 400 + second, action(code)


def fault(rng, start, length):
    if rng.random() < 0.5:
        about = {"check": "scratch", "subject": "mount:/scratch", "code": "mount-hung", "scope": "node"}
    else:
        code, scope = rng.choice((("xid-79", "node"), ("xid-48", "device"), ("xid-95", "device"), ("xid-74", "node")))
        about = {"check": "kernel", "subject": rng.choice(GPUS).subject, "code": code, "scope": scope}
    about |= {"severity": "critical", "message": f"{about['subject']} has failed with {about['code']}"}
    yield start, {"type": "opened"} | about
    yield start + 1, action("slurm-drained")
    if about["check"] == "kernel":
        yield start + 2, action("slurm-evicted", f"requeued job {rng.randrange(10**8)}: kernel: {about['message']}")
        yield start + length - 600, action("repair")
        yield from reboot(start + length - 600)
        yield start + length - 199, {"type": "changed"} | about
    yield start + length, {"type": "cleared"} | about
    yield start + length + 1, action("slurm-resumed")


def day_of(rng, day, midnight):
    """Yields one node's events of one day, and as a number the seconds that a fault or a maintenance takes."""
    if day == 0:
        yield midnight, action("started")
    if day in MAINTENANCE_DAYS:
        until = format_utc(datetime.fromtimestamp(midnight + 8 * 3600, UTC))
        yield midnight, action("maintenance", f"in maintenance until {until}: firmware")
        yield from reboot(midnight + 3600)
        yield midnight + 7200, action("maintenance-end")
        yield midnight + 7210, action("first-pass")
        yield 7210
    elif rng.random() < 0.1:
        yield from fault(rng, midnight + rng.uniform(1, 40_000), length := rng.uniform(700, 40_000))
        yield length
    if rng.random() < 0.1:
        about = {"check": "disk", "subject": "mount:/", "code": "disk-full", "severity": "warning", "message": "full"}
        yield from ((midnight + 50_000 + n, {"type": kind} | about) for n, kind in enumerate(("opened", "cleared")))
    for _ in range(int(JOBS / DAYS + rng.random())):
        culprit, job = rng.choices((None, "job", "node"), (90, 9.7, 0.3))[0], str(rng.randrange(10**8))
        about = {"job": job, "user": "uid 1000", "by": "uid 0", "status": int(bool(culprit)), "culprit": culprit}
        yield midnight + rng.uniform(1, DAY), {"type": "job", "message": f"job {job} has ended"} | about


def write_history(folder, began):
    """Returns the number of events, and the node-hours that they lose."""
    rng, database, count, lost = random.Random(1), Database("", folder), 0, 0.0
    names = [f"gpu{number:05}" for number in range(NODES)]
    database.migrate()
    insert = "INSERT INTO events (time, received, node, origin, type, code, data) VALUES (?, ?, ?, ?, ?, ?, ?)"
    for day in range(DAYS):
        rows = []
        for name in names:
            for each in day_of(rng, day, began + day * DAY):
                if not isinstance(each, tuple):
                    lost += each
                    continue
                (when, fields), count = each, count + 1
                event = NodeEvent(node=name, id=count, time=datetime.fromtimestamp(when, UTC), **fields)
                data = msgspec.json.encode(event).decode()
                rows.append((when, when, name, f"{count}@{when:.6f}", event.type, event.code, data))
        with database.transaction() as connection:
            connection.exec_driver_sql(insert, sorted(rows))
    since = datetime.fromtimestamp(began, UTC)
    records = {name: NodeRecord(verdict=Verdict(node=name, state="healthy", gpus=GPUS), since=since) for name in names}
    stamp = {"shelf": "nodes", "revision": 1, "written": began}
    with database.transaction() as connection:
        rows = [{"name": name, "data": msgspec.json.encode(each).decode(), **stamp} for name, each in records.items()]
        connection.execute(tables.records.insert(), rows)
        connection.execute(tables.fleet.update().values(revision=1))
        samples = [{"time": began // 300 * 300 + slot, "counts": "{}"} for slot in range(0, DAYS * DAY, 300)]
        connection.execute(tables.samples.insert(), samples)
    database.close()
    return count, lost / 3600


def memory(process, key):
    return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def timed(call, *args, **options):
    began = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - began


def meanwhile(client, work):
    """Returns the work's result, and the longest answer and the longest write during it."""
    answers, writes, done = [], [], threading.Event()

    def disturb():
        while not done.wait(0.05):
            answers.append(timed(client.get, "welcome", dict, node="gpu00000"))
            writes.append(timed(client.command, "resume" if len(writes) % 2 else "pause", OperatorRequest(reason="x")))

    (thread := threading.Thread(target=disturb)).start()
    try:
        return work(), max(answers) * 1000, max(writes) * 1000
    finally:
        done.set()
        thread.join()


def measure(installation):
    folder, began = Path(tempfile.mkdtemp(dir=installation.folder)), int(time.time()) - DAYS * DAY
    count, lost = write_history(folder, began)
    yield Figure("events in the history", count / 1e6, "million")
    yield Figure("the database", (folder / "hub.db").stat().st_size / 2**30, "GiB")
    (config := folder / "hub.toml").write_text('[hub]\nendpoint = "hub.sock"\nhistory_for = "100d"')
    config.chmod(0o644)
    pinned = "taskset", "-c", str(min(os.sched_getaffinity(0))), installation.nodevet
    command = *pinned, "hub", "--config", config, "--state-dir", folder
    client = HubClient(FleetOptions(endpoint=(Endpoint(str(folder / "hub.sock")),)), timeout=900)

    def report():
        return timed(client.get, "report", FleetReport, since="91d")

    for first in (True, False):  # the second hub has no memory to spare from making the index
        with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE) as process:
            try:
                if b"listening" not in (said := process.stderr.readline()):
                    raise SystemExit(said.decode())
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
                before, used = memory(process, "VmRSS"), process_cpu_seconds(process.pid)
                if first:
                    seconds, answer, write = meanwhile(client, report)
                    yield Figure("the first report, which waits for the index", seconds, "s")
                else:
                    times, answer, write = meanwhile(client, lambda: [report() for _ in range(5)])
                    yield Figure("a report, median of 5", median(times), "s")
                    yield Figure("a report, slowest of 5", max(times), "s", at_most=5)
                cpu = (process_cpu_seconds(process.pid) - used) / (1 if first else 5)
                yield Figure("  the hub's CPU for it, with that client's", cpu, "s")
                yield Figure("  the longest answer meanwhile", answer, "ms")
                yield Figure("  the longest write meanwhile", write, "ms")
                yield Figure("  peak memory, above that before", memory(process, "VmHWM") - before, "MiB", at_most=30)
                error = abs(client.get("report", FleetReport, since="91d").lost.node_hours - lost)
                yield Figure(f"  error in {lost:,.0f} lost node-hours", error, "h", at_most=0.01)
            finally:
                process.terminate()
