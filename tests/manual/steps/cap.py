"""The steps of docs/fleet/cap.md."""

import tomllib
from pathlib import Path

from agents import until
from hubs import fault
from manual.fleet import connect, join, start_hub

MESSAGE = "the licence server does not answer"


def a_check_fails_on_six_nodes(node):
    start_hub(node, **tomllib.loads(Path("/etc/nodevet/conf.d/cap.toml").read_text())["hub"])
    nodes = connect(node, "gpu[001-016,018-020]")
    licence = join(node, node.agent).switch("licence")
    node.agent.start()
    node.hub.shows(gpu017="healthy")
    about = {"check": "licence", "subject": "node", "message": MESSAGE, "remedy": "investigate", "cappable": True}
    for number in range(12, 17):  # each asks the hub before it goes out, as an agent does
        about["ago"] = 60 * (17 - number)
        made_up, asking = nodes[f"gpu{number:03}"], [fault("script-failed", capped=True, **about)]
        if not made_up.ask(standing=made_up._standing(asking, state="degraded", would_be="unhealthy")).capped:
            made_up.tell(fault("script-failed", **about))
    licence.fail(MESSAGE)
    node.agent.client.run(["licence"])
    until(lambda: node.hub.status().capped == "gpu[014-017]", "four nodes to be capped")
    until(lambda: "fleet agree" in node.agent.verdict().reason, "the agent to hear why")
