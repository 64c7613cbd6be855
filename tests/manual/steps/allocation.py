"""A job on a node that has no agent. Its stand-in for a training script breaks a GPU, and fails."""

import shutil


def a_node_with_gpus(node):
    assert node.gpus
    agent = {"root": node.machine.root, "default_checks": False, "volatile_state": False}
    node.save("/etc/nodevet/nodevet.toml", {"agent": agent, "checks.gpu": {"kind": "gpu", "timeout": "100s"}})
    steering, broken = node.gpus.folder / "steering", node.gpus.folder / "broken"
    node.gpus.set(3, action=1)
    shutil.copy(steering, broken)
    node.gpus.set(3, action=0)
    node.save("train.py", f"import os\nos.replace({str(broken)!r}, {str(steering)!r})\nraise SystemExit(1)\n")


def the_agent_is_ready(node):
    node.becomes("healthy")


def the_gpu_is_mended(node):
    node.gpus.set(3, action=0)
