"""An agent whose one check passes."""


def the_node_is_healthy(node):
    node.agent.switch()
    node.agent.start().becomes("healthy")
