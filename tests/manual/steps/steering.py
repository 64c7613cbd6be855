"""The steps of docs/fleet/steering.md."""

import threading
from datetime import UTC, datetime, timedelta

from agents import until
from hubs import fault
from manual.fleet import connect, hung_mount, join, off_the_bus, start_hub

from nodevet.model import JobCount, Maintenance


def some_nodes_are_out(node):
    start_hub(node)
    nodes = node.made_up = connect(node, "gpu[004-024]")
    nodes["gpu017"].tell(off_the_bus(ago=5400))
    nodes["gpu021"].tell(hung_mount(ago=900))
    nodes["gpu022"].tell(hung_mount(ago=600))


def one_node_is_slow(node):
    for name, speed in {"gpu001": 100, "gpu002": 101, "gpu003": 70}.items():
        agent = join(node, node.other_agent(name))
        measurement = {"name": "speed", "value": speed, "unit": "GB/s", "better": "higher"}
        agent.switch("bench", groups=["deep"]).finds({"outcome": "pass", "measurements": [measurement]})
        del agent.checks["bench"]["every"]
        (agent.options["root"] / "proc/1").mkdir()
        (agent.options["root"] / "proc/1/stat").write_text("1 (init) S" + " 0" * 30)
        agent.start()
    node.hub.shows(gpu001="healthy", gpu002="healthy", gpu003="healthy")


def two_nodes_run_a_job(node):
    def obey(made_up, jobs):
        until(lambda: made_up.ask() and made_up.orders, "the order")
        maintenance = Maintenance(datetime.now(UTC) + timedelta(hours=8))
        made_up.tell(state="pending", maintenance=maintenance, jobs=JobCount.of(jobs, "jobs in Slurm", kept_out=True))
        made_up.carry_out(made_up.orders.pop())

    for name, jobs in {"gpu005": 0, "gpu006": 0, "gpu007": 1, "gpu008": 1}.items():
        threading.Thread(target=obey, args=(node.made_up[name], jobs), daemon=True).start()


def two_nodes_observe_a_fault(node):
    about = {"check": "licence", "subject": "node", "message": "the licence server does not answer"}
    observed = fault("script-failed", remedy="investigate", observed=True, **about)
    for name, ago in {"gpu011": 900, "gpu012": 600}.items():
        node.made_up[name].tell(observed | {"ago": ago}, state="degraded", would_be="unhealthy")
