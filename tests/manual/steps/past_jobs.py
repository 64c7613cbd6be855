"""Two agents and a hub, and scripts in the place of Slurm's commands."""

import time

from agents import until
from slurm.test_past_jobs import Records


def a_job_failed_on_a_bad_node(node):
    hub, records = node.hub.start(), Records(node.folder("slurm"))
    node.save("/etc/nodevet/nodevet.toml", records.config.read_text())
    agents = [hub.enrol(node.other_agent(name)) for name in ("gpu020", "gpu021")]
    for agent in agents:
        agent.tables["fleet"]["heartbeat"] = "10s"
        (agent.options["root"] / "kern.log").touch()
        agent.check("kernel", "kernel_log", path="/kern.log", timeout="60s")
        agent.start()
    hub.shows(gpu020="healthy", gpu021="healthy")
    start = _next_second()
    with (agents[1].options["root"] / "kern.log").open("a") as log:
        log.write("[86400.000000] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
    until(lambda: hub.events("opened"), "the hub to have the fault")
    hub.shows(gpu021="unhealthy")
    records.runs(f"812|812|FAILED|1:0|{start}|{_next_second()}|0|gpu[020-021]|")


def _next_second():
    """Slurm's times are whole seconds."""
    second = int(time.time()) + 1
    until(lambda: time.time() > second)
    return second
