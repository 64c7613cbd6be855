"""The steps of docs/reference/labels.md."""

from agents import until


def eight_gpus(node):
    assert node.gpus
    node.agent.check("gpu", "gpu")
    node.agent.start()
    until(node.agent.client.labels, "the labels")
