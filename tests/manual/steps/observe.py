"""A cluster in observe mode, in which one GPU asks for a reset."""

from agents import until


def a_gpu_needs_a_reset(node):
    node.hub.start(silent_after="1h")
    for number in (15, 16):
        node.hub.node(f"gpu0{number}")
    node.gpus.set(3, action=1)
    node.agent.check("gpu", "gpu")
    node.hub.enrol(node.agent, "gpu017").start()
    until(lambda: node.agent.verdict().faults)
    node.hub.shows(gpu017="degraded")
    until(lambda: node.hub.events("opened", node="gpu017"))
