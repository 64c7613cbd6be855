"""An agent on a healthy node."""


def the_agent_runs(node):
    node.machine.write("/var/log/kern.log", "")
    node.agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    node.agent.check("mounts", "mount")
    node.agent.start().becomes("healthy")
