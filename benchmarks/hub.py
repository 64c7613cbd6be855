"""A hub on one core and SQLite, with 1,000 to 10,000 simulated agents at a 10 s heartbeat, over TLS on loopback.

The agents run on another core. A fault's time ends when the request that `fleet status` makes shows it.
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
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient

SIZES = tuple(map(int, os.environ.get("NODES", "1000,3000,10000").split(",")))
STEADY = 40  # seconds
FAULTS = 300
CORES = sorted(os.sched_getaffinity(0))


def credentials(installation):
    keys = installation.folder / "keys"
    wanted = "--hub", "127.0.0.1", "--nodes", f"gpu[00000-{max(SIZES):05}]"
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


async def gather(size, keys, *hubs):
    """Returns once the hub has heard from them all."""
    options = FleetOptions(endpoint=tuple(hub.tcp for hub in hubs), ca=keys / "ca.crt", cert=keys / "nodes/{node}.pem")
    nodes, deadline = [], time.monotonic() + 600
    for number in range(size):
        nodes.append(crowd.Node(number, options))
        if number % 10 == 0:
            await asyncio.sleep(0.02)
    while (await summary(hubs[0])).counts["healthy"] < size:
        if time.monotonic() > deadline:
            sys.exit("the nodes never all arrived")
        await asyncio.sleep(1)
    return nodes


async def load(installation, hub, keys, size):
    began = time.monotonic()
    nodes = await gather(size, keys, hub)
    arrival, greeted = time.monotonic() - began, cpu_seconds(hub)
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
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{hub.process.pid}/status").read_text())[1]) / 1024
    silent = sum(event.code == "silent" for event in await asyncio.to_thread(lambda: [*hub.client.history()]))
    return cores, [
        Figure(f"{size} nodes: until all have arrived", arrival, "s"),
        Figure("  CPU for that", greeted, "s"),
        Figure("  steady CPU", cores, "cores", at_most=1),
        Figure("  peak RSS", peak, "MiB", at_most=1024),
        Figure(f"  fault to status, median of {FAULTS}", median(delays), "s"),
        Figure("  fault to status, p99", quantiles(delays, n=100)[98], "s", at_most=1),
        Figure("  the whole command `fleet status`", commands[0], "s"),
        Figure("  with --json", commands[1], "s"),
        Figure("  nodes wrongly called silent", silent, at_most=0),
    ]


def measure(installation):
    keys, each = credentials(installation), []
    crowd.prepare()
    try:
        for size in SIZES:
            os.sched_setaffinity(0, CORES)
            with running(installation, keys) as hub:
                os.sched_setaffinity(0, CORES[-1:])
                cores, figures = asyncio.run(load(installation, hub, keys, size))
            each.append(cores / size)
            yield from figures
    finally:
        os.sched_setaffinity(0, CORES)
    yield Figure("CPU a node, largest against smallest", each[-1] / each[0], "times", at_most=1.25)
