"""An agent that follows a made-up kernel log."""

from pathlib import Path


def the_agent_reads_the_lines(node):
    node.machine.write("/var/log/kern.log", "")
    node.agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    node.agent.start().becomes("healthy")
    for line in Path("new-lines.log").read_text().splitlines(keepends=True):
        with node.machine.path("/var/log/kern.log").open("a") as log:
            log.write(line)
        node.agent.client.run()  # the machine may have no inotify instance to spare
