"""`nodevet withdraw`, on a real API server."""

import json

import pytest
from agents import NODEVET, until
from peers.kube_site import PENDING, UNHEALTHY, Site

from nodevet.schedulers.kubernetes.api_server import PAGE

HARD = "NoSchedule"


@pytest.fixture
def site(kube, agent, machine):
    return Site(kube, agent, machine)


def withdraw(site, *words):
    return site.kube.attempt(*NODEVET, "withdraw", "--config", site.agent.write(), *words)


def shown(thing):
    """All of an object that somebody may have written."""
    return json.dumps({**thing, "metadata": thing["metadata"] | {"managedFields": None}}).lower()


def test_nothing_of_ours_is_left_and_all_of_others(kube, site):
    site.with_gpus()
    site.label({"nvidia.com/gpu.product": "from-GFD"})
    kube.apply(kube.pod("keep") | {"metadata": {"name": "keep", "annotations": {"nodevet.io/evict": "false"}}})
    kube.pod_becomes("keep", "Running")
    site.add_taint("example.org/theirs", value="x")
    kube.patch("node", kube.node_name, {"spec": {"unschedulable": True}})
    site.agent.checks["probe"]["evict"] = True
    site.start(evict=True, taint="example.org/ours")
    site.breaks()
    site.shows("False")
    until(lambda: "nvidia.com/gpu.count" in site.labels(), "our labels")
    until(lambda: "nodevetfault" in shown(kube.get("pod", "keep")), "the pod's mark")
    site.label({"nvidia.com/gpu.family": "changed-by-hand"})

    done = withdraw(site)
    assert done.returncode == 0, done.stderr
    assert "the taint example.org/ours" in done.stdout
    site.mends()
    site.breaks()
    assert "nodevet" not in shown(kube.node())
    assert "nodevetfault" not in shown(kube.get("pod", "keep"))
    assert kube.taints() == {"example.org/theirs": HARD, "node.kubernetes.io/unschedulable": HARD}
    assert {name for name in site.labels() if "nvidia" in name} == {"nvidia.com/gpu.product", "nvidia.com/gpu.family"}
    assert kube.condition("Ready")["status"] == "True"
    assert "has nothing of ours" in withdraw(site).stdout
    lost = withdraw(site, "--node", "gpu999")
    assert lost.returncode and "no Node named gpu999" in lost.stderr


def test_our_device_plugin_leaves_the_kubelet(kube, site):
    def offered():
        return kube.node()["status"]["allocatable"].get("nvidia.com/gpu")

    site.with_gpus()
    site.start(device_plugin=True)
    until(lambda: offered() == "8", "the GPUs")
    withdraw(site)
    until(lambda: offered() == "0", "the kubelet to drop them")


def test_the_feature_file_goes_and_stays_gone(kube, site):
    site.with_gpus()
    file = site.agent.options["nfd_file"] = site.agent.folder / "features"
    site.start()
    until(file.exists, "the file")
    withdraw(site, "--node", "gpu999")
    assert file.exists()
    assert f"the file {file}" in withdraw(site).stdout
    site.breaks()
    site.agent.stop()
    assert not file.exists()


def test_all_nodes_are_cleaned_whatever_their_configuration_and_past_one_that_fails(kube, site):
    preset, pending = "example.org/preset", "example.org/pending"
    site.add_taint(preset)
    site.add_taint(pending)
    site.machine.reboot(uptime=1)
    site.agent.options["boot_grace"] = "1h"
    site.probe.fail()
    site.start(startup_taints=[preset], pending_taint=pending)
    site.shows("Unknown")
    site.agent.stop()
    site.options.clear()

    def add_node(name, taint=None, **metadata):
        spec = {"taints": [{"key": taint, "effect": HARD}]} if taint else {}
        kube.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, **metadata}, "spec": spec})

    for n in range(PAGE):
        add_node(f"idle-{n}")
    add_node("a-locked", UNHEALTHY)
    add_node("z-fresh", PENDING, labels={(dcgm := "nvidia.com/gpu.deploy.dcgm"): "paused-for-nodevet-reset"})
    record = {"nodevet.io/taint": "example.org/old", "nodevet.io/labels": '{"nvidia.com/gpu.count":"8"}'}
    add_node("z-of-0.1.0", "example.org/old", annotations=record, labels={"nvidia.com/gpu.count": "8"})
    kube.patch(
        "node", "z-of-0.1.0", {"status": {"conditions": [{"type": "NodevetHealthy", "status": "False"}]}}, "status"
    )
    with kube.refusing("nodes", "request.name == 'a-locked'"):
        locked = kube.url("node", "a-locked") + "?dryRun=All"
        until(lambda: kube.request("PATCH", locked, {}, content="merge-patch+json")[0] != 200, "the policy to hold")
        done = withdraw(site, "--all-nodes", "--json")
    assert done.returncode
    results = {each["node"]: each for each in json.loads(done.stdout)["nodes"]}
    assert "denied" in results.pop("a-locked")["problem"]
    assert results.keys() == {kube.node_name, "z-fresh", "z-of-0.1.0"}
    assert kube.get("node", "z-fresh")["metadata"]["labels"][dcgm] == "true"
    for name in results:
        assert not [word for word in ("nodevet", "example.org", "gpu.count") if word in shown(kube.get("node", name))]
