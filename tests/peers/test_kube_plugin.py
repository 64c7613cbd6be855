"""The device plugin on a real kubelet, with real pods and the stand-in for NVML."""

import signal

import pytest
from agents import until
from gpu.standin import StandIn
from peers.kube_scheduler import apply_in_vain

GPU = "nvidia.com/gpu"


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path / "nvml")


@pytest.fixture
def start(kube, new_agent, nvml, machine):
    def start(driver_root="/", **options):
        agent = new_agent()
        agent.options |= {"node": kube.node_name, "root": machine.root, "driver_root": driver_root}
        agent.env |= kube.agent_env | nvml.env
        agent.tables["kubernetes"] = {"device_plugin": True, **options}
        agent.check("gpu", "gpu")
        return agent.start(prefix=kube.prefix)

    return start


def allocatable_becomes(kube, count):
    def reached():
        status = kube.node()["status"]
        return (status["capacity"].get(GPU), status["allocatable"].get(GPU)) == ("8", str(count))

    until(reached, f"{count} of 8 GPUs to be allocatable")


def registrations(agent):
    return agent.log.count(f"registered {GPU}")


def test_a_gpu_goes_and_comes_back_across_restarts(kube, start, nvml):
    agent, ids = start(), [gpu["uuid"] for gpu in nvml.gpus]

    def given(pod):
        kube.pod_becomes(pod, "Succeeded")
        return sorted(kube.logs(pod).strip().split(","))

    allocatable_becomes(kube, 8)
    nvml.xid(3, 95)
    allocatable_becomes(kube, 7)
    apply_in_vain(kube, kube.pod("eight", "echo $NVIDIA_VISIBLE_DEVICES", gpus=8), f"Insufficient {GPU}")
    assert not kube.taints()

    agent.stop(signal.SIGKILL)
    allocatable_becomes(kube, 0)
    agent.start(prefix=kube.prefix)
    allocatable_becomes(kube, 7)
    before = registrations(agent)
    kube.kubelet("restart")
    until(lambda: registrations(agent) > before, "a new registration")
    kube.apply(kube.pod("seven", "echo $NVIDIA_VISIBLE_DEVICES", gpus=7))
    assert given("seven") == sorted({*ids} - {ids[3]})
    allocatable_becomes(kube, 7)
    assert kube.get("pod", "eight")["status"]["phase"] == "Pending"

    for action in (1, 0):  # the driver asks for a reset, and gets it
        nvml.set(3, action=action)
        agent.client.run()
    allocatable_becomes(kube, 8)
    assert given("eight") == sorted(ids)


def test_it_registers_again_when_an_overlapping_instance_has_left(kube, start, nvml):
    def leaves(leaving, staying, how):
        before = registrations(staying)
        leaving.stop(how)
        until(lambda: registrations(staying) > before, "a new registration")

    first = start()
    until(lambda: registrations(first))
    allocatable_becomes(kube, 8)
    second = start()
    until(lambda: registrations(second))
    leaves(first, second, signal.SIGKILL)  # the kubelet drops the newer one with the older
    nvml.set(0, remap_failed=1)
    second.client.run()
    allocatable_becomes(kube, 7)

    third = start()
    until(lambda: registrations(third))
    leaves(third, second, signal.SIGTERM)  # the older one's stream stays open, and no longer counts
    nvml.set(1, remap_failed=1)
    second.client.run()
    allocatable_becomes(kube, 6)
    kube.apply(kube.pod("six", "true", gpus=6))
    kube.pod_becomes("six", "Succeeded")


def test_a_pod_gets_the_device_nodes_from_under_the_drivers_root(kube, start, nvml, tmp_path):
    (dev := tmp_path / "driver/dev").mkdir(parents=True)
    for name in ("nvidiactl", *(f"nvidia{minor}" for minor in range(8))):
        (dev / name).symlink_to("/dev/null")
    start(driver_root=dev.parent, allocate_by=["device_nodes"])
    allocatable_becomes(kube, 8)
    kube.apply(kube.pod("two", "echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia*", gpus=2))
    kube.pod_becomes("two", "Succeeded")
    assert kube.logs("two").split() == ["void", "/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl"]
