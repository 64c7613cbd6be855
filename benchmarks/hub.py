"""A hub on one core and SQLite, with 1,000 and 10,000 simulated agents at a 10 s heartbeat, over TLS on loopback.

The agents run on another core. One counts as connected once its measurements are stored.
A fault's time ends when the request that `fleet status` makes shows it.
"""

import asyncio
import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles
from types import SimpleNamespace

import crowd
from harness import ENV, Figure
from idle import cpu_seconds

from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet_tests import FleetNorms
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient

SIZES = tuple(map(int, os.environ.get("NODES", "1000,10000").split(",")))
STEADY = 40  # seconds
FAULTS = 300
NODES, MIB, STEADY_CORES, CONNECT_SECONDS = 10_000, 500, 0.25, 45  # the targets
CORES = sorted(os.sched_getaffinity(0))


def credentials(installation, count):
    keys = installation.folder / "keys"
    wanted = "--hub", "127.0.0.1", "--nodes", f"gpu[00000-{count:05}]"
    subprocess.run([installation.nodevet, "hub", "credentials", keys, *wanted], check=True, capture_output=True)
    return keys


@contextlib.contextmanager
def running(installation, keys, database="", cores=CORES[:1]):
    folder = Path(tempfile.mkdtemp(dir=installation.folder))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        tcp = Endpoint(host="127.0.0.1", port=probe.getsockname()[1])
    (config := folder / "hub.toml").write_text(
        f'[hub]\ndatabase = "{database}"\nendpoint = "hub.sock"\nlisten = "{tcp}"'
    )
    config.chmod(0o644)
    pinned = "taskset", "-c", ",".join(map(str, cores)), installation.nodevet
    command = *pinned, "hub", "--config", config, "--state-dir", folder, "--credentials", keys / "hub"
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE) as process:
        try:
            if b"listening" not in (said := process.stderr.readline()):
                sys.exit(said.decode())
            client = HubClient(FleetOptions(endpoint=(Endpoint(str(folder / "hub.sock")),)), timeout=120)
            yield SimpleNamespace(process=process, tcp=tcp, client=client, config=config)
        finally:
            process.kill()


async def summary(hub):
    return await asyncio.to_thread(hub.client.status, nodes=False)


def memory_mib(hub, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{hub.process.pid}/status").read_text())[1]) / 1024


async def gather(size, keys, *hubs):
    """Starts the nodes, and returns them once all have their measurements stored."""
    options = FleetOptions(endpoint=tuple(hub.tcp for hub in hubs), ca=keys / "ca.crt", cert=keys / "nodes/{node}.pem")
    nodes, deadline = [crowd.Node(number, options) for number in range(size)], time.monotonic() + 600
    for number, node in enumerate(nodes):
        node.start()
        if number % 10 == 0:
            await asyncio.sleep(0.02)
    while not all(node.link.measurements_stored for node in nodes):
        for task in (node.task for node in nodes if node.task.done()):
            task.result()
        if time.monotonic() > deadline:
            sys.exit("the nodes never all arrived")
        await asyncio.sleep(0.2)
    return nodes


async def require_all_measured(hub, size):
    """Stops the benchmark unless the hub itself says that it has every node, and every measurement."""
    norms = (await asyncio.to_thread(hub.client.get, "tests/norms", FleetNorms)).norms
    counted = sum(norm.count for norm in norms.values()), sum((await summary(hub)).counts.values())
    if counted != (size * len(crowd.MEASUREMENTS), size):
        sys.exit(f"the hub has {counted[0]} measurements of {counted[1]} nodes, but {size} nodes have sent theirs")


async def load(installation, hub, keys, size):
    nodes = await gather(size, keys, hub)
    arrival, greeted = time.monotonic() - nodes[0].started, cpu_seconds(hub)
    measuring = asyncio.create_task(crowd.keep_measuring(nodes))
    await asyncio.sleep(STEADY)
    cores, delays = (cpu_seconds(hub) - greeted) / STEADY, []
    for node in random.Random(1).sample(nodes, FAULTS):
        began = time.monotonic()
        node.fail()
        while all(cause.hosts != node.name for cause in (await summary(hub)).causes):
            await asyncio.sleep(0.01)
        delays.append(time.monotonic() - began)
        await asyncio.sleep(0.05)
    commands = []
    for flags in ((), ("--json",)):
        began, command = time.monotonic(), (installation.nodevet, "fleet", "status", "--config", hub.config, *flags)
        await asyncio.to_thread(subprocess.run, command, env=ENV, check=True, stdout=subprocess.DEVNULL)
        commands.append(time.monotonic() - began)
    measuring.cancel()
    await require_all_measured(hub, size)
    peak = memory_mib(hub, "VmHWM")
    silent = sum(event.code == "silent" for event in await asyncio.to_thread(lambda: [*hub.client.history()]))
    return (peak, cores, greeted), [
        Figure(f"{size} nodes: until all have arrived", arrival, "s"),
        Figure("  CPU for that", greeted, "s", at_most=CONNECT_SECONDS),
        Figure("  steady CPU", cores, "cores", at_most=STEADY_CORES),
        Figure("  peak RSS", peak, "MiB", at_most=MIB),
        Figure(f"  fault to status, median of {FAULTS}", median(delays), "s"),
        Figure("  fault to status, p99", quantiles(delays, n=100)[98], "s", at_most=1),
        Figure("  the whole command `fleet status`", commands[0], "s"),
        Figure("  with --json", commands[1], "s"),
        Figure("  nodes wrongly called silent", silent, at_most=0),
    ]


def measure(installation):
    keys, each = credentials(installation, max(SIZES)), []
    crowd.prepare()
    try:
        for size in SIZES:
            os.sched_setaffinity(0, CORES)
            with running(installation, keys) as hub:
                os.sched_setaffinity(0, CORES[-1:])
                costs, figures = asyncio.run(load(installation, hub, keys, size))
            each.append(costs)
            yield from figures
    finally:
        os.sched_setaffinity(0, CORES)
    if added := SIZES[-1] - SIZES[0]:
        yield from added_node(
            "each added node", *((last - first) / added for first, last in zip(each[0], each[-1], strict=True))
        )


def added_node(which, mib, cores, seconds):
    """The figures of one more node. Their limits are a node's share of the targets."""
    yield Figure(f"{which}: memory", mib * 1024, "KiB", at_most=MIB * 1024 / NODES)
    yield Figure("  steady CPU", cores * 1e6, "µs/s", at_most=STEADY_CORES * 1e6 / NODES)
    yield Figure("  CPU to connect", seconds * 1000, "ms", at_most=CONNECT_SECONDS * 1000 / NODES)
