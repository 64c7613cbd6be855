"""An agent that follows a made-up kernel log."""

from pathlib import Path

from agents import until


def the_agent_reads_the_lines(node):
    node.machine.write("/var/log/kern.log", "")
    node.agent.check("kernel", "kernel_log", path="/var/log/kern.log", timeout="60s")
    node.agent.start().becomes("healthy")
    first, second = Path("new-lines.log").read_text().splitlines(keepends=True)
    for line, event in (first, "job_error"), (second, "opened"):
        with node.machine.path("/var/log/kern.log").open("a") as log:
            log.write(line)
        until(lambda event=event: node.agent.events(event), f"the event {event}")
