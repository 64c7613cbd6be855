"""An agent that runs the page's nhc.conf."""

from agents import until


def the_agent_has_found_the_fault(node):
    node.save(node.machine.root / "etc/passwd", "root:x:0:0::/root:/bin/sh\n")
    node.agent.start()
    until(lambda: (verdict := node.agent.verdict()).faults and len(verdict.checks) == 2, "both lines, and the fault")
