"""Which pod holds which GPU, under the names that device plugins and DRA drivers give out."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from gpu.kubelet import GPU, Kubelet

from nodevet.agent.handle import GpuInventory, MigStrategy
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod, may_hold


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


def test_minor_numbers_and_claims_lead_to_their_gpu_and_a_doubt_holds_every_gpu(rig, nvml):
    nvml.set(0, minor=1)
    nvml.set(1, minor=0)
    rig.poll()
    handle = SimpleNamespace(gpus=lambda: GpuInventory(rig.check.inventory(), MigStrategy.NONE, False))
    uuid, claim = nvml.gpus[4]["uuid"], "7b00ff6d-c0aa-45e1-9e07-e1e14be99c00"
    everything = set(range(8))
    plugins = {  # what was given; the GPUs that the pod surely holds, and those that it may
        (GPU, "nvidia0"): ({1}, {1}),
        (GPU, "nvidia1/gi1"): ({0}, {0}),
        (GPU, "nvidia2/vgpu0"): ({2}, {2}),
        (GPU, "nvidia3/gi1/vgpu2"): ({3}, {3}),
        (GPU, "nvidia9"): (set(), everything),
        ("nvidia.com/a100", uuid): ({4}, {4}),
        ("nvidia.com/a100", "2"): (set(), everything),
        ("example.org/fast", uuid): ({4}, {4}),
        ("example.org/vgpu", f"{uuid}-3"): (set(), everything),
        ("amd.com/cpx_nps4", "amdgpu_xcp_30"): (set(), everything),
        ("nvidia.com/hostdev", "0000:f1:00.2"): (set(), set()),
        ("nvidia.com/rdma_shared", "2"): (set(), set()),
    }
    claims = {
        ("gpu.nvidia.com", "gpu-2"): ({2}, {2}),
        ("gpu.nvidia.com", "gpu-3-mig-1g10gb-19-0"): ({3}, {3}),
        ("gpu.nvidia.com", "gpu-0"): ({1}, everything),  # an old driver would mean the index
        ("gpu.nvidia.com", "gpu-vfio-2"): (set(), everything),
        ("gpu.amd.com", "gpu-2-130", "k8s.gpu.amd.com/gpu=common"): (set(), everything),
        ("", "", f"k8s.gpu.nvidia.com/claim={claim}-gpu-5"): ({5}, {5}),
        ("example.org", "fast-0", f"nvidia.com/gpu={uuid}"): ({4}, {4}),
        ("example.org", "fast-1", "nvidia.com/gpu=all"): (set(), everything),
        ("compute-domain.nvidia.com", "channel-0", "k8s.compute-domain.nvidia.com/claim=x"): (set(), set()),
    }
    asks = [{"resources": {"limits": {GPU: "1"}}}]
    unreported = {
        ("claim",): ({"resourceClaims": [{"name": "gpu"}]}, "Running", everything),
        ("init",): ({"initContainers": asks}, "Pending", everything),
        ("past-init",): ({"initContainers": asks}, "Running", set()),
        ("sidecar",): ({"initContainers": [asks[0] | {"restartPolicy": "Always"}]}, "Running", everything),
        ("validator",): (
            {"resourceClaims": [{}], "initContainers": [{"resources": {"claims": [{}]}}]},
            "Running",
            set(),
        ),
    }
    pods = [
        {"metadata": {"namespace": "default", "name": str(name)}, "spec": spec, "status": {"phase": phase}}
        for name, (spec, phase, _) in unreported.items()
    ]
    with tempfile.TemporaryDirectory(prefix="nv", dir="/tmp") as folder, Kubelet(Path(folder)) as kubelet:
        for given in plugins:
            kubelet.gives(str(given), *given)
        for given in claims:
            kubelet.gives_claim(str(given), *given)
        options = KubernetesOptions(kubelet_dir=Path(folder))
        held = rig.wait(gpus_by_pod(handle, options, pods=msgspec.convert(pods, list[Pod])))
    for given, expected in (plugins | claims | {name: (set(), case[2]) for name, case in unreported.items()}).items():
        devices = held.get(("default", str(given)), set())
        surely = {n for n in everything if nvml.subject(n) in devices}
        assert (surely, {n for n in everything if may_hold(devices, nvml.subject(n))}) == expected, given
