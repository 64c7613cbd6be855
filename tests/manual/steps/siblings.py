"""A made-up host with four InfiniBand adapters."""

from checks.test_port_siblings import rails, rate


def one_port_is_slow(node):
    rails(node.machine, {}, {}, {}, rate(100))
    node.agent.check("infiniband", "infiniband")
    node.agent.write()
