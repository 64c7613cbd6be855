"""A node whose /scratch is not mounted, and then one whose GPU was taken out."""

from agents import until


def a_mount_is_missing(node):
    node.agent.check("scratch", "mount", path="/scratch", type="lustre", every="30s", recover_after=3)
    node.agent.start()
    node.agent.becomes("unhealthy")


def a_gpu_was_taken_out(node):
    node.agent.stop()
    node.agent.checks.clear()
    assert node.gpus
    node.agent.check("gpu", "gpu")
    node.agent.start()
    until(lambda: len(node.agent.verdict().gpus) == 8)
    node.agent.stop()
    node.gpus.gpus.pop()
    node.gpus.write()
    node.agent.start()
    until(lambda: [fault.code for fault in node.agent.verdict().faults] == ["gpu-missing"])
