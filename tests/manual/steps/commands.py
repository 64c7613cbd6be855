"""An agent whose one check passes."""


def the_agent_runs(node):
    node.agent.switch()
    node.agent.start().becomes("healthy")
