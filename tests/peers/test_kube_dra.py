"""Dynamic Resource Allocation, on a real API server, scheduler and kubelet that have device taints."""

import pytest
from agents import NODEVET, Switch, until
from peers.dra_driver import dra_driver
from peers.kube import Kube
from peers.kube_scheduler import is_refused
from peers.kube_site import HOLDING, UNHEALTHY, Site

DRIVER, VERSION = "gpu.nvidia.com", "resource.k8s.io/v1"


@pytest.fixture(scope="module")
def kube_cluster():
    with Kube(feature_gates="DRADeviceTaints=true", apis="resource.k8s.io/v1alpha3") as kube, dra_driver(kube, DRIVER):
        kube.apply({"apiVersion": VERSION, "kind": "DeviceClass", "metadata": {"name": "gpu"}, "spec": {}})
        yield kube


@pytest.fixture
def site(kube, agent, machine):
    site = Site(kube, agent, machine)
    site.with_gpus()
    return site


def publish(kube, attributes, driver=DRIVER):
    """`attributes` are each device's, by its name."""
    devices = [
        {"name": name, "attributes": {key: {"string": value} for key, value in each.items()}}
        for name, each in attributes.items()
    ]
    pool = {"name": kube.node_name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": kube.node_name, "pool": pool, "devices": devices}
    kube.apply({"apiVersion": VERSION, "kind": "ResourceSlice", "metadata": {"name": driver}, "spec": spec})


def claim_gpu(kube, name, uuid, **metadata):
    selector = {"cel": {"expression": f'device.attributes["{DRIVER}"].uuid == "{uuid}"'}}
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu", "selectors": [selector]}}]
    claim = {"apiVersion": VERSION, "kind": "ResourceClaim", "spec": {"devices": {"requests": requests}}}
    kube.apply(claim | {"metadata": {"name": name}})
    pod = kube.pod(name, resourceClaims=[{"name": "gpu", "resourceClaimName": name}])
    pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    kube.apply(pod | {"metadata": {"name": name, **metadata}})


def tainted_devices(kube, *names):
    def shown():
        return sorted(rule["spec"]["deviceSelector"]["device"] for rule in kube.list("devicetaintrule"))

    until(lambda: shown() == sorted(names), f"device taints on {names}")


def test_a_claimed_gpu_is_tainted_and_reset_only_once_its_pod_has_gone(kube, site):
    ids = [gpu["uuid"] for gpu in site.nvml.gpus]
    publish(kube, {f"gpu-{7 - n}": {"uuid": uuid} for n, uuid in enumerate(ids)})  # only the attribute tells
    reset = Switch(site.agent.folder, "reset")
    site.agent.tables["repair"] = {"reset_command": [reset.script], "every": "0.2s"}
    site.start(dra_only=True, evict=True)
    site.shows("True")  # an Xid from before the GPU check has attached would be lost
    claim_gpu(kube, "train", ids[2], annotations={"nodevet.io/evict": "false"})
    claim_gpu(kube, "neighbour", ids[5])
    for name in ("train", "neighbour"):
        kube.pod_becomes(name, "Running")
    site.nvml.xid(2, 95)
    site.nvml.xid(3, 95)
    tainted_devices(kube, "gpu-5", "gpu-4")
    until(lambda: site.agent.verdict().repair.endswith(f"{site.nvml.subject(2)}: default/train"), "repair to wait")
    site.tainted({})
    claim_gpu(kube, "good", ids[0])
    kube.pod_becomes("good", "Running")
    claim_gpu(kube, "late", ids[3])
    is_refused(kube, "late", "cannot allocate")
    assert not reset.runs

    kube.patch("pod", "train", {"metadata": {"annotations": None}})
    until(lambda: not kube.get("pod", "train"), "the eviction", 60)
    site.agent.becomes("healthy")
    assert reset.runs == 2
    tainted_devices(kube)
    kube.pod_becomes("late", "Running")
    assert len(site.agent.events("kubernetes-evicted")) == 1


def test_the_operators_monitor_with_a_claim_on_every_gpu_holds_no_reset_back(kube, site):
    publish(kube, {f"gpu-{n}": {"uuid": gpu["uuid"]} for n, gpu in enumerate(site.nvml.gpus)})
    kube.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu", "allocationMode": "All", "adminAccess": True}}]
    claim = {"apiVersion": VERSION, "kind": "ResourceClaim", "spec": {"devices": {"requests": requests}}}
    kube.apply(claim | {"metadata": {"name": "all"}})
    pod = kube.pod("dcgm", resourceClaims=[{"name": "gpu", "resourceClaimName": "all"}], restartPolicy="Always")["spec"]
    pod["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}}
    kube.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "nvidia-dcgm-dra"}, "spec": spec})
    until(lambda: [pod for pod in kube.list("pod") if pod["status"]["phase"] == "Running"], "its pod", 60)
    reset = Switch(site.agent.folder, "reset")
    site.agent.tables["repair"] = {"reset_command": [reset.script], "every": "0.2s"}
    site.start(dra_only=True)
    site.shows("True")
    site.nvml.xid(2, 95)
    until(lambda: reset.runs, "the reset")
    site.agent.becomes("healthy")
    tainted_devices(kube)


def test_partitions_are_tainted_and_only_our_rules_are_lifted(kube, site):
    bad, good = site.nvml.gpus[1], site.nvml.gpus[2]
    slices = {f"gpu-1-mig-{n}": {"uuid": f"MIG-{n}", "parentUUID": bad["uuid"]} for n in "ab"}
    publish(kube, slices | {"gpu-2": {"uuid": good["uuid"]}})
    publish(kube, {"gpu-9-136": {"parentPciAddr": f"{bad['address']}.0"}}, "gpu.amd.com")
    ours = *slices, "gpu-9-136"
    spec = {"deviceSelector": {"device": "theirs"}, "taint": {"key": "example.org/theirs", "effect": "NoSchedule"}}
    kube.apply({"apiVersion": f"{VERSION}alpha3", "kind": "DeviceTaintRule", "metadata": {"name": "x"}, "spec": spec})
    site.start()
    site.shows("True")
    site.nvml.xid(1, 95)
    tainted_devices(kube, "theirs", *ours)
    site.tainted({UNHEALTHY: "NoSchedule"})
    site.agent.stop()
    site.agent.options["mode"] = "observe"
    site.start()
    tainted_devices(kube, "theirs")
    site.set_mode("enforce")
    tainted_devices(kube, "theirs", *ours)
    said = kube.run(*NODEVET, "withdraw", "--all-nodes", "--config", site.agent.write())
    assert "the taint of the device gpu-9-136" in said
    tainted_devices(kube, "theirs")
    kube.delete("devicetaintrule")


def test_a_held_gpu_is_tainted_and_waits_only_for_its_own_pod(kube, site):
    ids = [gpu["uuid"] for gpu in site.nvml.gpus]
    kube.delete("resourceslice")  # a claim's selector is an error on another driver's device
    publish(kube, {f"gpu-{n}": {"uuid": uuid} for n, uuid in enumerate(ids)})
    site.start(dra_only=True, patch=HOLDING)
    site.shows("True")
    for name, gpu in ("user", 3), ("other", 6):  # earlier claims keep their devices, as no controller frees them
        claim_gpu(kube, name, ids[gpu])
    for name in "user", "other":
        kube.pod_becomes(name, "Running")
    site.hold(site.nvml.subject(3))
    tainted_devices(kube, "gpu-3")
    until(lambda: (jobs := site.agent.verdict().jobs) and jobs.count == 1, "its pod to be counted")
    kube.delete("pod", "user")
    until(lambda: not site.agent.verdict().holds[0].waiting, "the test to begin", 60)
    site.tainted({})
    claim_gpu(kube, "next", ids[3])
    is_refused(kube, "next", "cannot allocate")
