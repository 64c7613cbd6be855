"""Pausing the GPU Operator's clients changes only labels that say `true`, and resuming only our own pause."""

import pytest

from nodevet.schedulers.kubernetes.gpu_clients import PAUSED, pause_patch, resume_patch
from nodevet.schedulers.kubernetes.objects import KubeNode, ObjectMeta

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


@pytest.mark.parametrize(
    ("make", "before", "after"),
    [
        (pause_patch, "true", PAUSED),
        (pause_patch, "false", None),
        (pause_patch, "paused-for-driver-upgrade", None),
        (resume_patch, PAUSED, "true"),
        (resume_patch, f"{PAUSED}_paused-for-driver-upgrade", "paused-for-driver-upgrade"),
        (resume_patch, "paused-for-mig-change", None),
        (resume_patch, "false", None),
    ],
)
def test_a_label(make, before, after):
    node = KubeNode(ObjectMeta(resourceVersion="7", labels={PLUGIN: before, "nvidia.com/gpu.deploy.driver": "true"}))
    assert make(node) == ({"metadata": {"resourceVersion": "7", "labels": {PLUGIN: after}}} if after else {})
