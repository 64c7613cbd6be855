"""A node with an operator's report, and one test that passes once the page has shown that it runs."""

from agents import until

RELEASE = "release"


def a_fault_was_reported(node):
    test = node.agent.switch("bench", groups=["deep"])
    test.does(f"until [ -e {node.agent.folder / RELEASE} ]; do sleep 0.1; done")
    node.agent.start()
    assert node.agent.cli("report", "the fan rattles").returncode == 0


def the_test_has_passed(node):
    (node.agent.folder / RELEASE).touch()
    node.agent.becomes("healthy")
    until(lambda: node.agent.events("hold-end"))
