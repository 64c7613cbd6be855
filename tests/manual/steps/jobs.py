"""A job under which a stand-in GPU gets a memory error."""

import shutil

TRAIN = """\
import os, sys
os.replace({broken!r}, {steering!r})
sys.exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
"""


def a_gpu_will_break_under_the_job(node):
    steering, broken = node.gpus.folder / "steering", node.gpus.folder / "broken"
    node.gpus.set(3, uncorrected=1)
    shutil.copy(steering, broken)
    node.gpus.set(3, uncorrected=0)
    node.save("train.py", TRAIN.format(broken=str(broken), steering=str(steering)))
    node.agent.check("gpu", "gpu")
    node.agent.start().becomes("healthy")


def the_gpu_is_repaired(node):
    node.gpus.set(3, uncorrected=0)
    node.agent.client.run()  # or a poll that has read the error could open the fault again
    node.agent.client.clear(all=True)
    node.agent.client.run()
    node.agent.becomes("healthy")
