"""Runs a real hub and agent, and collects what a user gets from them: JSON, metrics and routes."""

import contextlib
import functools
import json
import re
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from agents import NODEVET, Agent, nodevet, until
from guards import own_process_table
from hubs import Hub, ask
from interface import manual
from processes import free_port
from receivers import DIRECT, QUICK, Receiver

GPU_FAULT = {"outcome": "fail", "subject": "gpu:0000:3b:00", "device": {"uuid": "GPU-5d1c7e02", "index": 0}}
MEASURED = [
    {"outcome": "skip", "subject": "fan:4"},
    *(
        {
            "outcome": "pass",
            "subject": f"fan:{n}",
            "measurements": [{"name": "a", "value": 1 + n // 2, "better": "lower"}],
        }
        for n in range(3)
    ),
]
KERNEL_LOG = """\
Mar  2 10:00:00 gpu017 kernel: NVRM: Xid (PCI:0000:3b:00): 13, pid=7, name=a, Graphics Exception
Mar  2 10:00:01 gpu017 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
Mar  2 11:00:00 gpu017 kernel: Linux version 6.8.0 (builder@example.org) #1 SMP
Mar  2 11:30:00 gpu017 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
"""


@functools.cache
def collect():
    """`json` maps a command or request to its output, and to the pages that describe that."""
    with contextlib.ExitStack() as stack:

        def new_folder():
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nv", dir="/tmp")))

        web = stack.enter_context(contextlib.closing(Receiver()))
        hub = stack.enter_context(contextlib.closing(Hub(new_folder())))
        agent = stack.enter_context(contextlib.closing(Agent(new_folder())))
        hub.tables["notify"] = {"webhook": web.url, **QUICK}
        hub.env = DIRECT
        hub.start().enrol(agent)
        agent.tables["metrics"] = {"endpoint": (address := f"127.0.0.1:{free_port()}")}
        agent.switch().finds(GPU_FAULT)
        agent.switch("load", groups=["deep"]).finds(*MEASURED)
        own_process_table(agent)
        agent.start().becomes("unhealthy")
        outputs = {"the webhook": (web.nth(1), ["notifications"]), **_of_the_node(agent), **_of_the_hub(hub)}
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
            metrics = page.read().decode()
        return SimpleNamespace(json=outputs, metrics=metrics + _hub_metrics(hub, agent), routes=[*_routes(hub)])


def _of_the_node(agent):
    (log := agent.folder / "kern.log").write_text(KERNEL_LOG)
    (nhc := agent.folder / "site.conf").write_text("FOO=bar\n")
    endpoint, config = ["--endpoint", agent.socket], ["--config", agent.config]
    runs = [
        ("check", config, "verdict"),
        ("status", endpoint, "verdict"),
        ("gate", endpoint, "verdict"),
        ("watch", endpoint, "verdict"),
        ("watch --events", [*endpoint, "--after", "0"], "verdict"),
        ("history", endpoint, "commands"),
        ("blame", [*endpoint, "--since", "1h"], "blame"),
        ("test", endpoint, "testing"),
        ("report", [*endpoint, "a test"], "commands"),
        ("clear", [*endpoint, "operator"], "commands"),
        ("silence", [*endpoint, "probe", "--for", "1h"], "commands"),
        ("maintenance", [*endpoint, "--for", "1h"], "commands"),
        ("doctor", config, "commands"),
        ("scan", [log], "scan"),
        ("nhc --lint", ["-c", nhc], "nhc-migration"),
    ]
    return {f"nodevet {command}": (_first_json(*command.split(), *args), [page]) for command, args, page in runs}


def _first_json(*args):
    with subprocess.Popen([*NODEVET, *args, "--json"], stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        process.terminate()  # `watch` never ends
    return json.loads(line)


def _of_the_hub(hub):
    def call(path, **body):
        return json.loads(ask(hub, f"/api/v1/{path}", json.dumps(body) if body else None)[2])

    order = {"hosts": "gpu017", "reason": "a test", "seconds": 0}
    outputs = {
        "GET /api/v1/status": call("status"),
        "GET /api/v1/history": call("history"),
        "POST /api/v1/silence": call("silence", words=["probe"], **order),
        "POST /api/v1/maintenance": call("maintenance", **order),
        "POST /api/v1/clear": call("clear", words=["no-such-fault"], **order),
        "POST /api/v1/pause": call("pause", reason="a test"),
        "an error of the hub": call("status?hosts=["),
        "nodevet fleet status": json.loads(nodevet("fleet", "status", "--endpoint", hub.socket, "--json").stdout),
    }
    return {name: (output, ["steering"]) for name, output in outputs.items()}


def _hub_metrics(hub, agent):
    """Some have samples only while a node is out."""
    agent.cli("report", "a test")
    return until(lambda: "nodevet_hub_faults{" in (page := ask(hub, "/metrics")[2]) and page, "the fault's metric")


def _routes(hub):
    """Those of the documented routes that the hub has. Each POST has a body that is refused."""
    documented = {("GET", path) for path in re.findall(r"`(/livez|/readyz|/metrics|/nodes/NAME)`", manual.code())}
    for method, first, others in re.findall(r"`(GET|POST) /api/v1/([\w/]+)[^`]*`((?:, `\w+`)*)", manual.text()):
        documented.update((method, f"/api/v1/{name}") for name in (first, *re.findall(r"\w+", others)))
    for method, path in documented:
        if ask(hub, path.replace("NAME", "gpu017"), "?" if method == "POST" else None)[0] not in (404, 405):
            yield f"{method} {path}"
