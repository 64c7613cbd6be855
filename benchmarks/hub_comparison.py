"""How long a hub takes to compare 10,000 nodes with 8 GPUs and 104 measurements each, and the memory that they add."""

import asyncio
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from harness import ENV, Figure

from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet_tests import FleetNorms
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.hub import serve
from nodevet.hub.packing import MEASUREMENTS, pack
from nodevet.hub.settings import HubOptions
from nodevet.model import Better, ComparedMeasurement

NODES, GPUS, NAMES = 10_000, 8, 13
SLOW_EVERY = 200  # nodes; one of its GPUs is 20% slow in the first measurement
BATCH = 500


def measure(installation):
    folder = Path(tempfile.mkdtemp(dir=installation.folder))
    with running_hub(installation, folder) as (process, _):
        empty = memory(process, "VmRSS")
    yield from asyncio.run(fill_and_compare(folder))
    with running_hub(installation, folder) as (process, client):
        began = time.monotonic()
        norms = client.get("tests/norms", FleetNorms).norms
        yield Figure(f"a restarted hub's first {len(norms)} norms", time.monotonic() - began, "s", at_most=5)
        yield Figure("memory that the measurements add", memory(process, "VmRSS") - empty, "MiB")
        yield Figure("  at the peak, since the hub's start", memory(process, "VmHWM") - empty, "MiB")


async def fill_and_compare(folder):
    hub = serve.Hub(HubOptions(state_dir=folder))
    await hub.store.load()
    storing, chance = asyncio.create_task(hub.store.run()), random.Random(0)
    for start in range(0, NODES, BATCH):
        batch = {f"gpu{number:05}": packed_node(number, chance) for number in range(start, start + BATCH)}
        await hub.store.change(partial(store, batch=batch))
    began, longest = time.monotonic(), 0.0
    comparing = asyncio.create_task(hub.measurements.spreads())
    while not comparing.done():
        asleep = time.monotonic()
        await asyncio.sleep(0.01)
        longest = max(longest, time.monotonic() - asleep - 0.01)
    took = time.monotonic() - began
    storing.cancel()
    hub.store.database.close()
    named = sum(spread.suspect_count for spread in comparing.result())
    return [
        Figure(f"comparing {NODES} nodes", took, "s", at_most=5),
        Figure("  longest stall of the hub's loop meanwhile", longest * 1000, "ms"),
        Figure(f"  suspects named, with {NODES // SLOW_EVERY} slow GPUs", named),
    ]


def store(tx, batch):
    tx[MEASUREMENTS].update(batch)


def packed_node(number, chance):
    now, own = datetime.now(UTC), []
    for gpu in range(GPUS):
        device = {"subject": f"gpu:0000:{gpu + 24:02x}:00", "uuid": f"GPU-{chance.getrandbits(144):036x}"}
        for name in range(NAMES):
            value = chance.gauss(100, 2) * (1 if number % SLOW_EVERY or gpu or name else 0.8)
            about = {"node": "", "check": "pytorch", "time": now, "model": "NVIDIA H100 80GB HBM3", **device}
            own.append(ComparedMeasurement(f"speed_{name}", value, "GB/s", Better.HIGHER, "torch 2.9, 700 W", **about))
    return pack(own, now - timedelta(days=1))


@contextlib.contextmanager
def running_hub(installation, folder, options=""):
    (config := folder / "hub.toml").write_text(f'[hub]\nendpoint = "hub.sock"\n{options}')
    config.chmod(0o644)
    command = installation.nodevet, "hub", "--config", config, "--state-dir", folder
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE) as process:
        try:
            if b"listening" not in (said := process.stderr.readline()):
                sys.exit(said.decode())
            yield process, HubClient(FleetOptions(endpoint=(Endpoint(str(folder / "hub.sock")),)), timeout=120)
        finally:
            process.terminate()


def memory(process, key):
    return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
