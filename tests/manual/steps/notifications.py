"""An agent with no hub, whose webhook is a small server on loopback."""

import contextlib
import json

from receivers import Receiver


def an_agent_has_a_webhook(node):
    node.web = node.stack.enter_context(contextlib.closing(Receiver()))
    node.agent.switch()
    node.agent.tables["notify"] = {"webhook": node.web.url, "group_for": "0.3s"}
    node.agent.start().becomes("healthy")


def the_webhook_is_called(node):
    node.save("received.json", json.dumps(node.web.nth(1)))
