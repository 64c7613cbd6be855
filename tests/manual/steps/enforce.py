"""A node that enforces, with the page's own file of its mode."""


def the_agent_runs(node):
    node.agent.start()
