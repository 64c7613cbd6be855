"""The steps of docs/fleet/rollout.md."""

from agents import until
from manual.fleet import connect, join, start_hub


def the_check_fails_on_one_node(node):
    node.save("/etc/nodevet/licence.sh", "#!/bin/sh\necho 'the licence server does not answer'; exit 1\n")
    start_hub(node)
    connect(node, "gpu[018-032]")
    join(node, node.agent).start()
    until(lambda: node.hub.status().would_drain, "the fault to open")


def the_agent_reloads(node):
    assert node.agent.reload().code == "reloaded"
    node.hub.shows(gpu017="unhealthy")
