"""The steps of docs/reference/api.md."""


def a_check_fails(node):
    node.agent.switch("scratch", groups=["storage"]).fail("/scratch is not mounted")
    node.agent.start()
    node.agent.becomes("unhealthy")
