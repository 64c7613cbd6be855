"""Which pod holds which GPU, under the ids that NVIDIA's plugin and ours give out."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from gpu.kubelet import GPU, Kubelet

from nodevet.agent.handle import GpuInventory, MigStrategy
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod


def test_every_kind_of_id_leads_to_its_gpu(rig, nvml):
    nvml.set(6, mig=1, slices=[{"uuid": "MIG-a1", "attributes": (16, 1, 1, 0, 1, 0, 1, 1, 9984)}])
    rig.poll()
    ids = [gpu["uuid"] for gpu in nvml.gpus]
    handle = SimpleNamespace(gpus=lambda: GpuInventory(rig.check.inventory(), MigStrategy.NONE, False))
    cases = {
        "uuids": (GPU, ids[:2], [0, 1]),
        "index": (GPU, ["2"], [2]),
        "amd": ("amd.com/gpu", [nvml.gpus[7]["address"] + ".0"], [7]),
        "replicas": (f"{GPU}.shared", [f"{ids[3]}::1", "4::0"], [3, 4]),
        "mig": ("nvidia.com/mig-1g.10gb", ["MIG-a1"], [6]),
        "mig-index": (GPU, ["6:0"], [6]),
        "old-mig": (GPU, [f"MIG-{ids[6]}/7/0"], [6]),
    }
    with tempfile.TemporaryDirectory(prefix="nv", dir="/tmp") as folder:
        options = KubernetesOptions(kubelet_dir=Path(folder))
        with Kubelet(Path(folder)) as kubelet:
            for pod, (resource, given, _) in cases.items():
                kubelet.gives(pod, resource, *given)
            kubelet.gives("stranger", GPU, "GPU-unknown")
            kubelet.gives("network", "rdma/hca", "0")
            held = rig.wait(gpus_by_pod(handle, options))
        assert held.pop(("default", "stranger")) == {"GPU-unknown"}
        assert held == {("default", pod): set(map(nvml.subject, case[2])) for pod, case in cases.items()}
        with pytest.raises(KubernetesError, match="cannot call List of the kubelet"):
            rig.wait(gpus_by_pod(handle, options))
