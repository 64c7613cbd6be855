"""The steps of docs/fleet/hub.md. The page itself starts the hub."""

from agents import until

from nodevet.errors import NoAnswer


def the_agent_connects(node):
    def hub_answers():
        try:
            return node.hub.status()
        except NoAnswer:
            return None

    until(hub_answers, "the hub to answer")
    node.agent.switch()
    node.agent.start()
    node.hub.shows(gpu017="healthy")
