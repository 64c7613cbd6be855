"""How soon the page is usable in Chromium, with 10,000 nodes that have 8 GPUs and 104 measurements each.

Each run has a hub that has just started and that nobody has looked at, and a browser with an empty cache.
"""

import asyncio
import contextlib
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import hub_comparison
from harness import ENV, Figure
from hub_comparison import BATCH, GPUS, NODES, memory, packed_node
from playwright.sync_api import sync_playwright

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.hub import records, serve
from nodevet.hub.packing import MEASUREMENTS
from nodevet.hub.page.signin import COOKIE
from nodevet.hub.settings import HubOptions
from nodevet.model import CheckResult, Fault, Gpu, Outcome, Remedy, State, Verdict

RUNS, IN_A_RACK, BAD_EVERY = 3, 18, 47
SOUGHT = NODES - 7  # the node whose GPU is searched for, by its serial number
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# Gives the time since the navigation began, once a frame with that element has been painted.
WHEN_PAINTED = """(selector) => new Promise((done) => {
  const finish = () => setTimeout(() => done(performance.now()));
  const look = () => (document.querySelector(selector) ? finish() : requestAnimationFrame(look));
  requestAnimationFrame(look);
})"""


def measure(installation):
    if not (chromium := shutil.which("chromium")):
        sys.exit("this needs Chromium; tests/peers/install installs it")
    folder = prepare(installation)
    options = ["--disable-background-networking", "--no-proxy-server", ONLY_LOOPBACK]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=options) as browser:
        runs = [visit(installation, folder, browser) for _ in range(RUNS)]
    drawn, usable, sent, added = map(statistics.median, zip(*runs, strict=True))
    yield Figure("until the map is drawn and a search answers", usable, "s", at_most=2)
    yield Figure("  until the map is drawn", drawn, "s")
    yield Figure("  sent to the browser by then", sent / 2**20, "MiB")
    yield Figure("memory that an open page adds to the hub", added, "MiB")


def visit(installation, folder, browser):
    with running_hub(installation, folder) as (process, address), signed_in(browser, folder, address) as page:
        before = memory(process, "VmRSS")
        page.goto(address)
        drawn = page.evaluate(WHEN_PAINTED, f'#map a[href="/nodes/gpu{NODES - 1:05}"]')
        page.keyboard.press("/")
        page.keyboard.insert_text(serial_of(SOUGHT, 3))
        usable = page.evaluate(WHEN_PAINTED, f'#results a[href="/nodes/gpu{SOUGHT:05}"]')
        sent = page.evaluate("performance.getEntries().reduce((sum, each) => sum + (each.transferSize ?? 0), 0)")
        page.locator("#worst_spreads .spread").first.wait_for()
        time.sleep(3)
        return drawn / 1000, usable / 1000, sent, memory(process, "VmRSS") - before


def prepare(installation):
    """Makes a hub's credentials and its database."""
    folder = Path(tempfile.mkdtemp(dir=installation.folder))
    command = installation.nodevet, "hub", "credentials", folder / "keys", "--hub", "127.0.0.1", "--reader", "wall"
    subprocess.run(command, env=ENV, check=True, capture_output=True)
    asyncio.run(fill(folder))
    return folder


async def fill(folder):
    hub = serve.Hub(HubOptions(state_dir=folder))
    await hub.store.load()
    storing, chance = asyncio.create_task(hub.store.run()), random.Random(0)
    for start in range(0, NODES, BATCH):
        await hub.store.change(partial(store, numbers=range(start, start + BATCH), chance=chance))
    storing.cancel()
    hub.store.database.close()


def store(tx, numbers, chance):
    for number in numbers:
        name = f"gpu{number:05}"
        tx[records.NODES][name], tx[MEASUREMENTS][name] = node_record(name, number, chance), packed_node(number, chance)


def serial_of(number, gpu):
    return f"165{number:08}{gpu:02}"


def node_record(name, number, chance):
    now, gpus, bad = datetime.now(UTC), [], {}
    for gpu in range(GPUS):
        identity = f"GPU-{uuid.UUID(int=chance.getrandbits(128))}", gpu, "NVIDIA H100 80GB HBM3", serial_of(number, gpu)
        gpus.append(Gpu(f"gpu:0000:{gpu + 24:02x}:00", State.HEALTHY, *identity))
    if not number % BAD_EVERY:
        gpu, code = chance.choice(gpus), chance.choice(("xid-48", "xid-74", "xid-79", "xid-95"))
        about = {"check": "kernel", "subject": gpu.subject, "code": code, "message": f"GPU {gpu.index} has {code}"}
        fault = Fault(**about, severity="critical", scope="node", remedy=Remedy.REBOOT, clears_on="reboot", since=now)
        bad = {"state": State.UNHEALTHY, "faults": (fault,), "reason": fault.message, "remedy": fault.remedy}
    checks = tuple(CheckResult(f"check-{each}", Outcome.PASS) for each in range(20))
    verdict = Verdict(**{"node": name, "state": State.HEALTHY, "gpus": tuple(gpus), "checks": checks} | bad)
    labels = {CLIQUE: f"{uuid.UUID(int=number // IN_A_RACK)}.1", DRIVER: "580.65.06" if number % 999 else "575.57.08"}
    facts = {f"fact {each}": "usual" for each in range(30)}
    return records.NodeRecord(verdict=verdict, since=now, labels=labels, facts=facts)


@contextlib.contextmanager
def running_hub(installation, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = f"127.0.0.1:{free.getsockname()[1]}"
    options = f'listen = "{where}"\ncredentials = "{folder}/keys/hub"\nsilent_after = "1h"\n'
    with hub_comparison.running_hub(installation, folder, options) as (process, _):
        yield process, f"https://{where}/"


@contextlib.contextmanager
def signed_in(browser, folder, address):
    token = (folder / "keys/tokens/wall.token").read_text().strip()
    with browser.new_context(ignore_https_errors=True, viewport={"width": 1440, "height": 1000}) as context:
        context.set_default_timeout(120_000)
        context.add_cookies([{"name": COOKIE, "value": token, "url": address, "secure": True}])
        yield context.new_page()
