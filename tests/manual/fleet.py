"""A hub with made-up nodes, for the steps of the pages on the fleet.

Give the faults of several nodes different ages. `fleet status` words it differently if all began in the same second.
"""

from hubs import fault

from nodevet.config.hosts import expand
from nodevet.model import Gpu

H100 = "NVIDIA H100 80GB HBM3"
SLOTS = [f"gpu:0000:{bus}:00" for bus in ("18", "2a", "3a", "5d", "9a", "ab", "ba", "db")]


def start_hub(node, **options):
    """Made-up nodes send no heartbeats, so this hub waits a day for one."""
    return node.hub.start(silent_after="1d", **options)


def connect(node, hosts, **fields):
    """Returns the made-up nodes by name."""
    return {name: node.hub.node(name, **fields) for name in expand(hosts)}


def gpus(count=8):
    return [Gpu(slot, "healthy", index=index, product=H100) for index, slot in enumerate(SLOTS[:count])]


def off_the_bus(**fields):
    return fault("xid-79", subject=SLOTS[3], message="GPU 3 fell off the bus", **fields)


def hung_mount(**fields):
    about = {"check": "scratch", "subject": "mount:/scratch", "message": "/scratch hangs: no answer within 5s"}
    return fault("mount-hung", remedy="investigate", clears_on="passes", **about, **fields)


def join(node, agent):
    """Has a real agent report to the hub, once it is started."""
    agent.tables["fleet"] = {"endpoint": node.hub.socket, "heartbeat": "1s"}
    return agent
