"""An agent with eight stand-in GPUs, of which one is broken."""


def a_row_cannot_be_remapped(node):
    node.gpus.set(3, remap_failed=1)
    node.agent.check("gpu", "gpu")
    node.agent.start().becomes("unhealthy")
