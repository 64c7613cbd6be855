"""The node of the README."""


def a_gpu_lacks_two_links(node):
    node.gpus.set(5, links=(1,) * 16 + (0, 0))
    node.agent.checks["gpu"] = {"kind": "gpu", "timeout": "60s"}
    node.agent.write()
