"""Two agents and a hub, and scripts in the place of Slurm's commands."""

import time

from agents import until
from manual.fleet import start_hub
from slurm.test_past_jobs import Records


def a_job_failed_on_a_bad_node(node):
    hub, records = start_hub(node), Records(node.folder("slurm"))
    node.save("/etc/nodevet/nodevet.toml", records.config.read_text())
    agents = [hub.enrol(node.other_agent(name)) for name in ("gpu020", "gpu021")]
    for agent in agents:
        agent.tables["fleet"]["heartbeat"] = "10s"
        (agent.options["root"] / "kern.log").touch()
        agent.check("kernel", "kernel_log", path="/kern.log")
        agent.start()
    hub.shows(gpu020="healthy", gpu021="healthy")
    start = _next_second()
    with (agents[1].options["root"] / "kern.log").open("a") as log:
        log.write("[86400.000000] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
    agents[1].client.run()  # the machine may have no inotify instance to spare
    until(lambda: hub.events("opened"), "the hub to have the fault")
    hub.shows(gpu021="unhealthy")
    records.runs(f"812|812|FAILED|1:0|{start}|{_next_second()}|0|gpu[020-021]|")


def _next_second():
    """Slurm's times are whole seconds."""
    second = int(time.time()) + 1
    until(lambda: time.time() > second)
    return second
