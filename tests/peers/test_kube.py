"""The Node's condition, taints, labels and Events, on a real API server, scheduler and kubelet."""

import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from agents import NODEVET, until
from gpu.standin import NOT_LOADED
from peers.kube_scheduler import apply_in_vain, is_refused
from peers.kube_site import PENDING, UNHEALTHY, Site

CLIQUE = "nvidia.com/gpu.clique"
CLUSTER = uuid.UUID("7b00ff6d-c0aa-45e1-9e07-e1e14be99c00")
HARD, SOFT = "NoSchedule", "PreferNoSchedule"
# Code for the agent, with which its start takes as long as its first checks.
AFTER_THE_FIRST_PASS = """
from nodevet.agent.core import Agent

async def start(agent, start=Agent.start):
    await start(agent)
    while agent.ledger.verdict.waiting_for:
        await agent.ledger.next_change().wait()

Agent.start = start
"""


@pytest.fixture
def site(kube, agent, machine):
    return Site(kube, agent, machine)


def test_a_fault_keeps_pods_away_until_it_is_mended(kube, site):
    site.start()
    site.shows("True")
    site.breaks()
    site.tainted({UNHEALTHY: HARD})
    assert "probe: the fan has stopped" in site.shows("False")["message"]
    apply_in_vain(kube, kube.pod("train"), "taint")
    until(lambda: any("the fan has stopped" in event["message"] for event in kube.list("event")), "the fault's Event")
    site.agent.stop(signal.SIGKILL)
    site.probe.mend()
    site.start()
    kube.pod_becomes("train", "Running")
    site.shows("True")
    until(lambda: {"FaultCleared"} <= {event["reason"] for event in kube.list("event")}, "the Events")
    described = kube.kubectl("describe", "node", kube.node_name).partition("Events:")[2]
    assert "the fan has stopped" in described
    assert "FaultCleared" in described
    assert kube.condition("Ready")["status"] == "True"


def test_what_others_wrote_survives_their_writing_at_the_same_time(kube, site):
    site.start()
    site.shows("True")
    theirs = {"type": "TheirCondition", "status": "True"}
    kube.patch("node", kube.node_name, {"status": {"conditions": [theirs]}}, "status")
    kube.patch("node", kube.node_name, {"spec": {"unschedulable": True}})
    keys = [f"example.org/t{n}" for n in range(40)]
    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(site.add_taint, key, value="x") for key in keys]
        flips = 0
        while flips < 3 or not all(write.done() for write in writes):
            site.agent.client.report("fan rattles")
            until(lambda: UNHEALTHY in kube.taints(), "our taint")
            site.agent.client.clear(all=True)
            until(lambda: UNHEALTHY not in kube.taints(), "our taint to go")
            flips += 1
        assert [write.result() for write in writes] == [None] * 40
    site.tainted(dict.fromkeys([*keys, "node.kubernetes.io/unschedulable"], HARD))
    assert kube.node()["spec"]["unschedulable"]
    assert kube.condition("TheirCondition")["status"] == "True"


def test_a_start_up_taint_stays_until_the_node_has_passed(kube, site):
    preset = "startup-taint.cluster-autoscaler.kubernetes.io/nodevet"
    ours = "status-taint.cluster-autoscaler.kubernetes.io/nodevet"
    site.add_taint(preset)
    site.machine.reboot(uptime=1)
    site.agent.options["boot_grace"] = "1h"
    site.probe.fail()
    site.start(startup_taints=[preset], taint=ours)
    site.tainted({preset: HARD, PENDING: HARD})
    assert site.shows("Unknown")["reason"] == "Starting"
    site.mends()
    site.tainted({})
    site.breaks()
    site.tainted({ours: HARD})
    site.options["taint"] = UNHEALTHY
    site.agent.reload()
    site.tainted({UNHEALTHY: HARD})


def test_pods_follow_the_clique_label_and_labels_of_others_stay(kube, site):
    nvml = site.with_gpus()
    site.label({"nvidia.com/gpu.product": "from-GFD"})
    wanted = {"key": CLIQUE, "operator": "In", "values": [f"{CLUSTER}.4"]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [wanted]}]}
    together = {"labelSelector": {"matchLabels": {"app": "ring"}}, "topologyKey": CLIQUE}
    for name, rule in (("first", {"nodeAffinity": required}), ("second", {"podAffinity": [together]})):
        affinity = {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms} for kind, terms in rule.items()}
        kube.apply(kube.pod(name, labels={"app": "ring"} if name == "first" else {}, affinity=affinity))
    site.start()
    until(lambda: site.labels().get("nvidia.com/gpu.count") == "8", "our labels")
    is_refused(kube, "first", "affinity")
    is_refused(kube, "second", "affinity")
    nvml.set_all(cluster=CLUSTER.bytes, clique=4)
    site.agent.client.run()
    kube.pod_becomes("first", "Running")
    kube.pod_becomes("second", "Running")
    nvml.set_all(cluster=bytes(16), clique=0)
    site.agent.client.run()
    until(lambda: CLIQUE not in site.labels(), "the label to go")
    site.options["labels"] = False
    site.agent.reload()
    until(lambda: [name for name in site.labels() if "nvidia" in name] == ["nvidia.com/gpu.product"], "ours to go")
    assert site.labels()["nvidia.com/gpu.product"] == "from-GFD"


def test_the_gpu_operator_can_install_and_upgrade_its_driver(kube, site):
    nvml = site.with_gpus(count=8, every="0.2s")
    nvml.driver(error=NOT_LOADED)
    site.label({"nvidia.com/gpu.deploy.driver": "true"})
    site.start()
    site.tainted({UNHEALTHY: SOFT})
    kube.apply(kube.pod("driver"))  # like the Operator's, it tolerates nothing of ours
    kube.pod_becomes("driver", "Running")
    nvml.driver(error=None)
    site.shows("True")
    site.tainted({})
    for label, busy, done in (
        ("nvidia.com/gpu-driver-upgrade-state", "pod-restart-required", "upgrade-done"),
        ("nvidia.com/mig.config.state", "pending", "success"),
    ):
        site.label({label: busy})
        assert site.shows("Unknown")["reason"] == "Maintenance"
        site.tainted({PENDING: SOFT})
        until(lambda: not nvml.attached, "the agent to let go of the driver")
        site.label({label: done})
        site.shows("True")
        site.tainted({})
    assert len(site.agent.events("opened")) == 1
    site.label({"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"})
    site.shows("Unknown")
    assert "gpu.deploy.dcgm" in site.agent.verdict().maintenance.reason
    site.agent.client.maintenance(None)
    site.shows("True")


@pytest.mark.parametrize(("kind", "plural"), [("ClusterPolicy", "clusterpolicies"), ("NVIDIADriver", "nvidiadrivers")])
def test_a_dead_driver_is_a_hard_taint_unless_an_operator_would_bring_one(kube, site, kind, plural):
    def restart_with(taints):
        site.agent.stop()
        site.start()
        site.tainted(taints)

    site.with_gpus(count=8).driver(error=NOT_LOADED)
    site.start()
    site.tainted({UNHEALTHY: HARD})
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": kind, "plural": plural}
    spec = {"group": "nvidia.com", "scope": "Cluster", "names": names, "versions": [version]}
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    kube.apply(definition | {"metadata": {"name": f"{plural}.nvidia.com"}})
    url, policy = f"/apis/nvidia.com/v1/{plural}", {"apiVersion": "nvidia.com/v1", "kind": kind}
    try:
        until(lambda: kube.request("POST", url, policy | {"metadata": {"name": "p"}})[0] == 201, "the policy")
        restart_with({UNHEALTHY: SOFT})  # the node is fresh: nobody has labelled it
        site.label({"feature.node.kubernetes.io/pci-1002.present": "true"})
        site.tainted({UNHEALTHY: HARD})
        site.label({"nvidia.com/gpu.deploy.driver": "true"})
        site.tainted({UNHEALTHY: SOFT})
        kube.request("PATCH", f"{url}/p", {"spec": {"driver": {"enabled": False}}}, content="merge-patch+json")
        restart_with({UNHEALTHY: HARD})
    finally:
        kube.delete("customresourcedefinition", f"{plural}.nvidia.com")


def test_replacement_is_asked_only_for_hardware_and_never_through_anothers_condition(kube, site):
    name = "AcceleratedHardwareReady"
    disk = site.agent.switch("disk")
    site.start(replace_condition=name, replace_reason="NvidiaXID79Error")
    site.breaks()
    site.shows("False")
    disk.finds({"outcome": "fail", "code": "worn", "remedy": "replace", "message": "it is worn out"})
    site.agent.client.run()
    shown = until(lambda: kube.condition(name), "the condition")
    assert (shown["status"], shown["reason"]) == ("False", "NvidiaXID79Error")
    assert "it is worn out" in shown["message"]
    site.set_mode("observe")
    until(lambda: not kube.condition(name), "observe mode to lift it")
    site.set_mode("enforce")
    until(lambda: kube.condition(name), "the condition")
    assert all("worn" in event.message for event in site.agent.events("kubernetes-replace"))
    site.agent.client.maintenance(datetime.now(UTC) + timedelta(hours=1), reason="new disk")
    until(lambda: not kube.condition(name), "maintenance to lift it")
    site.agent.client.maintenance(None)
    until(lambda: kube.condition(name), "the condition")

    theirs = {"type": name, "status": "True", "reason": "NvidiaGPUIsReady", "message": "monitoring is active"}
    kube.patch("node", kube.node_name, {"status": {"conditions": [theirs]}}, "status")
    assert "another program" in until(lambda: site.agent.events("kubernetes-not-replaced"), "a word")[0].message
    assert "another program" in kube.attempt(*NODEVET, "doctor", "--config", site.agent.write()).stdout
    site.options["replace_condition"] = "KernelReady"
    site.agent.reload()
    until(lambda: kube.condition("KernelReady"), "the other type")
    site.options.clear()
    kube.run(*NODEVET, "withdraw", "--config", site.agent.write())
    assert not kube.condition("KernelReady")
    assert kube.condition(name).items() >= theirs.items()


def test_a_reboot_that_would_wipe_the_state_leads_to_replacement(kube, site):
    site.agent.options["volatile_state"] = True
    site.agent.tables["repair"] = {"reboot_command": ["false"]}
    site.start(replace_condition="KernelReady")
    site.probe.finds({"outcome": "fail", "remedy": "reboot"})
    site.agent.client.run()
    until(lambda: kube.condition("KernelReady"), "the condition")


def test_a_fault_that_opens_before_the_reconciler_runs_is_an_event(kube, site):
    site.probe.fail("the pump has stopped")
    site.start(patch=AFTER_THE_FIRST_PASS)
    until(lambda: any("the pump has stopped" in event["message"] for event in kube.list("event")), "the fault's Event")


def test_a_reload_loses_no_event_that_waits_for_the_api_server(kube, site):
    site.start()
    site.shows("True")
    with kube.stopped_api():
        for subject in ("pump:1", "pump:2"):
            site.probe.finds({"outcome": "fail", "subject": subject})
            site.agent.client.run()
        site.options["timeout"] = "20s"  # the reconciler is made anew
        site.agent.reload()
    until(lambda: any("on pump:2" in event["message"] for event in kube.list("event")), "the fault's Event", 90)


def test_a_steady_node_asks_and_writes_nothing(kube, site):
    site.agent.checks["probe"]["every"] = "0.05s"
    site.probe.does('echo "the fan turns at $$ rpm"; exit 1')
    site.start()
    site.shows("False")
    site.tainted({UNHEALTHY: HARD})
    first_requests = {"create events 201", "watch nodes 200", "get /apis/resource.k8s.io/v1 200"}
    until(lambda: first_requests <= {*kube.requests()}, "the Event, the watch and the look for device taints")
    kube.forget_requests()
    runs = site.probe.runs
    until(lambda: site.probe.runs > runs + 110, "more than one period of the reconciler", 90)
    assert kube.requests() == []


def test_an_api_server_that_is_down_changes_no_verdict(kube, site):
    site.start(timeout="1s")
    site.shows("True")
    with kube.stopped_api():
        until(lambda: site.agent.events("kubernetes-trouble"), "the trouble to be told")
        assert site.agent.client.run().state == "healthy"
        site.breaks()
        assert site.agent.verdict().state == "unhealthy"
    site.tainted({UNHEALTHY: HARD})
    until(lambda: "can update the Node again" in site.agent.log, "the end of the trouble")
    with kube.frozen_api():
        site.mends()
        until(lambda: "did not answer within 1s" in site.agent.log, "a try")
        assert site.agent.verdict().state == "healthy"
    site.tainted({})


def test_doctor_finds_a_wrong_name(kube, site):
    for name, expected in ((kube.node_name, "is there"), ("gpu999", "no Node named gpu999; set agent.node")):
        site.agent.options["node"] = name
        said = json.loads(kube.attempt(*NODEVET, "doctor", "--json", "--config", site.agent.write()).stdout)
        assert expected in json.dumps(said)
