"""Stores one file of each format in a folder named after this release. See docs/develop/releasing.md.

Real agents and a real hub write them, on made-up hosts. Files of earlier releases stay as they are.

    PYTHONPATH=tests .venv/bin/python tests/formats/write.py
"""

import asyncio
import contextlib
import getpass
import re
import shutil
import signal
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agents import Agent, patched, until
from checks.parts import interface
from hubs import Hub, fault, measured
from machine import Machine
from receivers import DIRECT, QUICK, Receiver

from nodevet import __version__
from nodevet.api.fleet import NoteRequest
from nodevet.api.fleet_tests import RunBegun, RunRequest, RunState, RunStep
from nodevet.api.leases import HostReport, LeaseRequest, Leases
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2, hub_pb2
from nodevet.hub import housekeeping, serve, settings
from nodevet.hub.credentials import Authority
from nodevet.hub.records import HUBS
from nodevet.hub.report import index
from nodevet.model import ActiveTestReport, Gpu, State

FOLDER = Path("/tmp/nodevet-example")  # the same on every machine, as the saved configuration has its paths
GPU = "gpu:0000:3b:00"
SLOTS = [f"gpu:0000:{bus}:00" for bus in ("18", "2a", "9a", "ab", "ba", "db")]
LATER = datetime.now(UTC) + timedelta(hours=1)


def gemm(subject, value):
    measurement = {"name": "gemm", "value": value, "unit": "TFLOP/s", "better": "higher", "setup": "bf16"}
    return {"outcome": "pass", "subject": subject, "measurements": [measurement | {"tolerance": 0.15}]}


def wear_parts(agent, machine):
    """Gives the checks something to note: a counter that rises, and a slow port that an operator accepts."""
    for number, speed in enumerate((100000, 100000, 100000, 25000)):
        interface(machine, f"eth{number}", speed=speed)
    for corrected in ("0", "3"):
        machine.write("/sys/devices/system/edac/mc/mc0/ce_count", corrected)
        machine.write("/sys/devices/system/edac/mc/mc0/ue_count", "0")
        agent.client.run(["memory", "ports"])
    agent.client.clear("ports", forget=True)


def lone_agents_files(agent, web):
    """An agent with no hub, which was stopped under maintenance."""
    machine, mirror = Machine(agent.folder / "host"), agent.folder / "mirror.json"
    machine.write("/var/log/kern.log", "")
    agent.options |= {"root": machine.root, "mirror": mirror, "volatile_state": False}
    agent.tables["notify"], agent.env = {"webhook": web.url, **QUICK}, DIRECT
    agent.tables["repair"] = {"idle_command": ["true"], "reset_command": ["true"], "reboot": False, "every": "0.1s"}
    gpu, fan, pump = agent.switch("gpu"), agent.switch("fan", fail_for="1h"), agent.switch("pump")
    bench, drives = agent.switch("bench", groups=["deep"]), agent.switch("drives")
    agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    agent.check("memory", "edac")
    agent.check("ports", "ethernet")
    drives.finds({"outcome": "pass", "subject": "drive:nvme1", "device": {"uuid": "nvme-77", "serial": "S77"}})
    agent.start().client.report("a cable is loose")
    agent.client.clear("operator")
    agent.stop()
    machine.reboot(uptime=1)
    drives.mend()
    agent.start()

    device = {"uuid": "GPU-5d1c7e02", "index": 3}
    gpu.finds({"outcome": "fail", "subject": GPU, "code": "slow", "remedy": "reset_gpu", "device": device})
    agent.client.run(["gpu"])
    gpu.finds({"outcome": "pass", "subject": GPU, "device": device})
    until(lambda: agent.client.run(["gpu"]).state == "healthy", "the repair")
    worn = {"outcome": "fail", "subject": GPU, "code": "worn", "remedy": "replace", "device": device}
    for finding in worn, {"outcome": "pass", "subject": GPU, "device": {"uuid": "GPU-90e4aa31", "index": 3}}:
        gpu.finds(finding)
        agent.client.run(["gpu"])
    until(lambda: agent.client.run(["gpu"]).state == "healthy", "the replacement")
    agent.client.maintenance(LATER, reason="a new cable")
    agent.client.maintenance(None)
    agent.becomes("healthy")
    agent.cli("run", "--", "false")
    bench.finds(*map(gemm, SLOTS, (640.5, 641, 639, 642, 400, 320)))
    agent.client.test()
    agent.client.clear(SLOTS[-2], forget=True)
    wear_parts(agent, machine)

    pump.fail("the pump has stalled")
    agent.client.run(["pump"])
    del agent.checks["pump"]
    agent.checks["graphics"] = agent.checks.pop("gpu")
    agent.reload()
    with machine.path("/var/log/kern.log").open("a") as log:
        print("NVRM: Xid (PCI:0000:5e:00): 31, pid=4242, name=python, MMU Fault", file=log)
        print("NVRM: Xid (PCI:0000:5e:00): 94, pid=4242, name=python, Contained: SM (0x1). RST: No", file=log)
        print("NVRM: Xid (PCI:0000:5e:00): 79, GPU has fallen off the bus.", file=log)
    agent.client.report("a fan rattles")
    fan.fail("fan 2 has stopped")
    agent.client.run()
    until(lambda: any("xid-79" in each["text"] for each in web.got), "the notification")
    agent.client.silence("fan", LATER, reason="a new one is ordered")
    agent.client.silence("bench", LATER, reason="it is known", code="outlier", subject=SLOTS[-1])
    agent.client.maintenance(LATER, reason="new firmware")
    until(lambda: "new firmware" in mirror.read_text(), "the mirror")
    agent.stop()
    in_state = agent.state_dir / "state.db", agent.state_dir / "notices.json", *agent.state_dir.glob("last-good-*.json")
    return {file.name: file for file in (*in_state, mirror, agent.folder / "agent.sock.verdict")}


def fleets_files(hub, agent, web):
    """A hub, and an agent that it keeps in service with a fault. That agent is killed in an ordered test."""
    hub.tables["notify"], hub.env = {"webhook": web.url, **QUICK}, DIRECT
    hub.start(max_out=0, silent_after="1h", tests_at_once=5)
    gpus = [Gpu(GPU, State.HEALTHY, "GPU-0b7f3c55", 0, "NVIDIA H100 80GB HBM3", "1650123456789")]
    nodes = [hub.node(f"gpu00{n}", labels={"nvidia.com/gpu.clique": "a.1"}) for n in range(1, 6)]
    for node in nodes[:3]:
        node.tell(fault("xid-74"))
    nodes[3].tell(fault(ago=86400), gpus=gpus)
    opened = {key: value for key, value in fault().items() if key not in ("ago", "clears_on")}
    nodes[3].record({"type": "opened", **opened}, {"type": "job", "job": "42", "user": "batch", "status": 1})
    assert nodes[3].permit() == nodes[4].permit("test") == ""
    judged = {"tolerance": 0.25, "comparison": "outlier", "expected": 800, "against": "peers"}
    nodes[4].measure(measured(412.5, node="gpu005", subject=GPU, uuid="GPU-71c0d9e4", **judged))
    assert hub.cli("report").returncode == 0  # it makes the timelines; later events stay new marks

    hub.enrol(agent, "gpu018").options["root"] = Machine(agent.folder / "host").root
    licence, bench = agent.switch("licence"), agent.switch("bench", groups=["deep"], timeout="1h")
    bench.does("sleep 600")
    agent.start(prefix=patched("import socket; socket.gethostname = lambda: 'gpu018'"))
    hub.shows(gpu018="healthy")
    licence.fail("the licence server is down")
    until(lambda: any(each.capped for each in agent.client.run(["licence"]).faults), "the cap")

    run = hub.client.post("tests/begin", RunRequest(hosts="gpu[005,018]", reason="a new rack"), RunBegun).run
    step = RunStep(run=run, start={"gpu005": ("bench",), "gpu018": ("bench",)})
    hub.client.post("tests/step", step, RunState)
    (order,) = until(lambda: nodes[4].ask() and nodes[4].orders, "the order")
    report = to_message(ActiveTestReport(measurements=(measured(410, node="gpu005"),)), agent_pb2.ActiveTestReport)
    nodes[4].ask(test=hub_pb2.OrderedTestState(order=order.id, report=report))
    until(lambda: bench.runs and hub.client.post("tests/step", step, RunState).nodes["gpu018"].progress, "the test")

    hub.client.change_notes(NoteRequest(hosts="gpu004", text="ticket HW-1042"))
    hub.command("maintenance", hosts="gpu001", seconds=3600, wait=0)
    hub.command("pause")
    hub.client.post("leases/report", HostReport(pool="ray", host="gpu005"), Leases)
    hub.client.post("leases/take", LeaseRequest(pool="ray", count=1), Leases)
    until(lambda: any("incident" in each["text"] for each in web.got), "the notification")
    hub.stop()
    agent.stop(signal.SIGKILL)
    asyncio.run(_what_takes_minutes_or_postgresql(settings.load(hub.config).hub))

    authority = Authority(hub.folder / "credentials")
    for role in ("operator", "reader", "fleet"):
        authority.token(role, role)
        (authority.folder / f"tokens/{role}.token").write_text(f"example-{role}-token")  # so that a test can show it
        authority.token(role, role)
    files = {"hub.db": hub.state_dir / "hub.db", "tokens": authority.folder / "hub/tokens"}
    return files | {"with-hub/state.db": agent.state_dir / "state.db"}


async def _what_takes_minutes_or_postgresql(options):
    hub = serve.Hub(options)
    await hub.store.load()
    storing = asyncio.create_task(hub.store.run())
    await hub.store.change(housekeeping._sample)
    await hub.store.change(lambda tx: tx[HUBS].update({hub.id: tx.now}))
    await index._add_marks(hub.store)
    storing.cancel()
    hub.store.database.close()


def require_nothing_of_this_machine(file):
    for own in (Path(__file__).resolve().parents[2], sys.prefix, socket.gethostname().partition(".")[0]):
        found = re.search(rb'[\s"@=]%b\b' % re.escape(str(own).encode()), file.read_bytes())
        assert not found, f"{file.name} holds {own}"


def main():
    target = Path(__file__).with_name(__version__)
    if target.exists():
        sys.exit(f"{target} exists, and what a release wrote must stay")
    if getpass.getuser() != "root":
        sys.exit("run it as root, or your name ends up in the files")
    with contextlib.ExitStack() as stack:
        FOLDER.mkdir(0o700)
        stack.callback(shutil.rmtree, FOLDER)
        for name in ("hub", "with-hub"):
            (FOLDER / name).mkdir(0o700)
        web, lone, hub, joined = Receiver(), Agent(FOLDER), Hub(FOLDER / "hub"), Agent(FOLDER / "with-hub")
        for each in (web, lone, hub, joined):
            stack.callback(each.close)
        files = lone_agents_files(lone, web) | fleets_files(hub, joined, web)
        for file in files.values():
            require_nothing_of_this_machine(file)
        for name, file in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / name)


if __name__ == "__main__":
    main()
