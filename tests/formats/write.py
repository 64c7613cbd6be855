"""Stores one file of each format in a folder named after this release. Run it once for each release that changes one.

A real agent and a real hub write them, on a made-up host. Files of earlier releases stay as they are.

    PYTHONPATH=tests .venv/bin/python tests/formats/write.py
"""

import asyncio
import contextlib
import getpass
import shutil
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agents import Agent, until
from hubs import Hub, fault
from machine import Machine
from receivers import DIRECT, QUICK, Receiver

from nodevet import __version__
from nodevet.api.leases import HostReport, LeaseRequest, Leases
from nodevet.hub import housekeeping, serve
from nodevet.hub.credentials import Authority
from nodevet.hub.records import HUBS
from nodevet.hub.settings import HubOptions

GPU = "gpu:0000:3b:00"
LATER = datetime.now(UTC) + timedelta(hours=1)


def agents_files(agent, web):
    machine, mirror = Machine(agent.folder / "host"), agent.folder / "mirror.json"
    machine.write("/var/log/kern.log", "")
    agent.options |= {"root": machine.root, "mirror": mirror, "volatile_state": False}
    agent.tables["notify"], agent.env = {"webhook": web.url, **QUICK}, DIRECT
    agent.tables["repair"] = {"idle_command": ["true"], "reset_command": ["true"], "reboot": False, "every": "0.1s"}
    gpu, fan = agent.switch("gpu"), agent.switch("fan", fail_for="1h")
    agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    agent.start().client.report("a cable is loose")
    agent.client.clear("operator")
    agent.stop()
    machine.reboot(uptime=1)
    agent.start()

    device = {"uuid": "GPU-5d1c7e02", "index": 3}
    gpu.finds({"outcome": "fail", "subject": GPU, "code": "slow", "remedy": "reset_gpu", "device": device})
    agent.client.run(["gpu"])
    gpu.finds({"outcome": "pass", "subject": GPU, "device": device})
    until(lambda: agent.client.run(["gpu"]).state == "healthy", "the repair")
    with machine.path("/var/log/kern.log").open("a") as log:
        print("NVRM: Xid (PCI:0000:5e:00): 31, pid=4242, name=python, MMU Fault", file=log)
        print("NVRM: Xid (PCI:0000:5e:00): 79, GPU has fallen off the bus.", file=log)
    agent.client.report("a fan rattles")
    fan.fail("fan 2 has stopped")
    agent.client.run()
    until(lambda: any("xid-79" in each["text"] for each in web.got), "the notification")
    agent.client.silence("fan", LATER, reason="a new one is ordered")
    agent.client.maintenance(LATER, reason="new firmware")
    until(lambda: "new firmware" in mirror.read_text(), "the mirror")
    agent.stop()
    return [agent.state_dir / "state.db", agent.state_dir / "notices.json", mirror]


def hubs_files(hub, web):
    hub.tables["notify"], hub.env = {"webhook": web.url, **QUICK}, DIRECT
    hub.start()
    nodes = [hub.node(f"gpu00{n}", labels={"nvidia.com/gpu.clique": "a.1"}) for n in range(1, 6)]
    for node in nodes[:3]:
        node.tell(fault("xid-74"))
    nodes[3].tell(fault(ago=86400))
    opened = {key: value for key, value in fault().items() if key not in ("ago", "clears_on")}
    nodes[3].record({"type": "opened", **opened}, {"type": "job", "job": "42", "user": "batch", "status": 1})
    assert nodes[3].permit() == ""
    hub.command("maintenance", hosts="gpu001", seconds=3600, wait=0)
    hub.command("pause")
    hub.client.post("leases/report", HostReport(pool="ray", host="gpu005"), Leases)
    hub.client.post("leases/take", LeaseRequest(pool="ray", count=1), Leases)
    until(lambda: any("incident" in each["text"] for each in web.got), "the notification")
    hub.stop()
    asyncio.run(_what_takes_minutes_or_postgresql(hub.options["state_dir"]))

    authority = Authority(hub.folder / "credentials")
    for role in ("operator", "reader", "fleet"):
        authority.token(role, role)
        (authority.folder / f"tokens/{role}.token").write_text(f"example-{role}-token")  # so that a test can show it
        authority.token(role, role)
    return [hub.options["state_dir"] / "hub.db", authority.folder / "hub/tokens"]


async def _what_takes_minutes_or_postgresql(state_dir):
    hub = serve.Hub(HubOptions(state_dir=state_dir))
    await hub.store.load()
    storing = asyncio.create_task(hub.store.run())
    await hub.store.change(housekeeping._sample)
    await hub.store.change(lambda tx: tx[HUBS].update({hub.id: tx.now}))
    storing.cancel()
    hub.store.database.close()


def main():
    target = Path(__file__).with_name(__version__)
    if target.exists():
        sys.exit(f"{target} exists, and what a release wrote must stay")
    if getpass.getuser() != "root":
        sys.exit("run it as root, or your name ends up in the files")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        web, agent, hub = (Receiver(), Agent(Path(folder)), Hub(Path(folder)))
        hub.options["state_dir"] = Path(folder, "hub")
        for each in (web, agent, hub):
            stack.callback(each.close)
        files = [*agents_files(agent, web), *hubs_files(hub, web)]
        target.mkdir()
        for file in files:
            assert folder.encode() not in file.read_bytes(), f"{file.name} holds a path of this machine"
            shutil.copyfile(file, target / file.name)


if __name__ == "__main__":
    main()
