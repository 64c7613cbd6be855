"""An agent whose one check passes."""


def the_node_is_healthy(node):
    node.agent.switch(timeout="60s")
    node.agent.start().becomes("healthy")
