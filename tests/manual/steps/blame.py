"""A node on which one GPU asks for a reset."""

from agents import until


def a_gpu_needs_a_reset(node):
    node.gpus.set(3, action=1)
    node.agent.check("gpu", "gpu")
    node.agent.start()
    until(lambda: node.agent.verdict().faults)
