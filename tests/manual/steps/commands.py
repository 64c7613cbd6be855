"""An agent whose one check passes."""


def the_agent_runs(node):
    node.agent.switch(timeout="60s")
    node.agent.start().becomes("healthy")
