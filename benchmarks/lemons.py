"""The lemon ranking on simulated fleets: how right it is, and how quick for 10,000 nodes.

The score was tuned on seeds 0 to 9, so none of those is used here.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CHECKOUT, ENV, Figure

from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.hub import nodes
from nodevet.hub.records import CONNECTIONS, NodeConnection, NodeReport
from nodevet.model import State, Verdict

SEEDS = range(100, 120)
SIZE, LARGE = 500, 10_000


def measure(installation):
    sys.path.append(str(CHECKOUT / "tests"))
    from lemon_fleet import Month

    scores = [Month(seed, SIZE).score(Path(tempfile.mkdtemp(dir=installation.folder))) for seed in SEEDS]
    planted, listed, found = map(sum, zip(*scores, strict=True))
    yield Figure(f"lemons in {len(SEEDS)} fleets of {SIZE} nodes", planted)
    yield Figure("  precision, as simulated", 100 * found / listed, "%")
    yield Figure("  recall, as simulated", 100 * found / planted, "%")
    yield from speed(installation, Month(SEEDS.stop, LARGE))


def speed(installation, month, database=""):
    folder = Path(tempfile.mkdtemp(dir=installation.folder))
    asyncio.run(enrol(month.hub(folder, database), month.nodes))
    (config := folder / "hub.toml").write_text(
        f'[hub]\nendpoint = "hub.sock"\nsilent_after = "1h"\ndatabase = "{database}"'
    )
    config.chmod(0o644)
    client = HubClient(FleetOptions(endpoint=(Endpoint(str(folder / "hub.sock")),)), timeout=120)
    command = installation.nodevet, "hub", "--config", config, "--state-dir", folder
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        try:
            if b"listening" not in (said := process.stderr.readline()):
                sys.exit(said.decode())
            first, others = pool.submit(timed, client.lemons), []
            while not first.done():
                others.append(timed(lambda: client.status(nodes=False)))
                time.sleep(0.2)
            yield Figure(f"{len(month.nodes)} nodes: a hub's first answer", first.result(), "s")
            yield Figure("  slowest `fleet status` meanwhile", max(others), "s", at_most=1)
            answer, later = client.lemons(), []
            while client.lemons().time == answer.time:
                time.sleep(0.1)
                later.append(timed(client.lemons))
            yield Figure("  slowest later answer, through a renewal", max(later), "s", at_most=1)
            found = len({lemon.node for lemon in answer.lemons}.intersection(month.lemons))
            yield Figure("  precision, as simulated", 100 * found / len(answer.lemons), "%")
            yield Figure("  recall, as simulated", 100 * found / len(month.lemons), "%")
        finally:
            process.kill()


async def enrol(hub, names):
    def step(tx):
        for name in names:
            tx[CONNECTIONS][name] = NodeConnection(hub=hub.id, greeted=tx.now.timestamp())
            nodes.apply_report(tx, name, NodeReport(verdict=Verdict(node=name, state=State.HEALTHY)))

    await hub.store.load()
    storing = asyncio.create_task(hub.store.run())
    await hub.store.change(step)
    storing.cancel()
    hub.store.database.close()


def timed(call):
    began = time.monotonic()
    call()
    return time.monotonic() - began
