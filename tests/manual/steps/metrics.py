"""The steps of docs/reference/metrics.md."""

import socket

from agents import until


def a_check_fails(node):
    def listens():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", 9477)) == 0

    node.agent.switch("licence").fail("the licence server does not answer")
    node.agent.start()
    node.agent.becomes("unhealthy")
    until(listens, "the metrics to be served")
