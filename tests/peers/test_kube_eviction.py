"""Eviction and repair, with real pods, Jobs and disruption budgets."""

import pytest
from agents import LONG_CAP_QUESTION, Switch, until
from peers.kube_scheduler import apply_in_vain
from peers.kube_site import UNHEALTHY, Site

POLICY = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}, {"type": "NodevetFault"}]}],
}


@pytest.fixture
def site(kube, agent, machine):
    return Site(kube, agent, machine)


def job(kube, name, script, **spec):
    template = {"spec": kube.pod(name, script, **spec)["spec"]}
    rules = {"backoffLimit": 0, "podFailurePolicy": POLICY, "template": template}
    kube.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": rules})


def running(kube, name):
    pods = kube.list("pod", labelSelector=f"job-name={name}")
    return [p for p in pods if p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"]]


def test_a_job_survives_the_loss_of_its_gpu_which_is_then_reset(kube, site):
    nvml = site.with_gpus()
    reset = Switch(site.agent.folder, "reset")
    site.agent.tables["repair"] = {"reset_command": [reset.script], "every": "0.2s"}
    site.start(device_plugin=True, evict=True)
    until(lambda: kube.node()["status"]["allocatable"].get("nvidia.com/gpu") == "8", "eight GPUs")
    kube.apply(kube.pod("neighbour", gpus=2))
    job(kube, "train", "echo $NVIDIA_VISIBLE_DEVICES; sleep 3600", gpus=1)
    kube.pod_becomes("neighbour", "Running")
    first = until(lambda: running(kube, "train"), "the Job's pod", 60)[0]["metadata"]["name"]
    held = until(lambda: kube.logs(first).strip(), "its GPU")
    nvml.xid([gpu["uuid"] for gpu in nvml.gpus].index(held), 95)
    until(lambda: [p for p in running(kube, "train") if p["metadata"]["name"] != first], "its replacement", 60)
    site.agent.becomes("healthy")
    assert reset.runs == 1
    assert [event.code for event in site.agent.events("kubernetes-evicted", "repair")] == [
        "kubernetes-evicted",
        "repair",
    ]
    assert "failed" not in kube.get("job", "train")["status"]
    neighbour = kube.get("pod", "neighbour")
    assert neighbour["status"]["phase"] == "Running"
    assert "deletionTimestamp" not in neighbour["metadata"]


def test_a_budget_holds_off_eviction_and_a_cordon_the_reboot(kube, site):
    reboot = Switch(site.agent.folder, "reboot")
    site.agent.options["volatile_state"] = False
    site.agent.tables["repair"] = {"reboot_command": [reboot.script], "every": "0.2s"}
    site.start(evict=True)
    site.shows("True")
    selector = {"matchLabels": {"app": "logger"}}
    template = {"metadata": {"labels": {"app": "logger"}}, "spec": kube.pod("x", restartPolicy="Always")["spec"]}
    daemons = {"selector": selector, "template": template}
    kube.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "logger"}, "spec": daemons})
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    kube.apply({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}, "spec": budget})
    kube.apply(kube.pod("db", labels={"app": "db"}))
    kube.apply(kube.pod("web"))
    until(lambda: [pod["status"]["phase"] for pod in kube.list("pod")] == ["Running"] * 3, "three pods", 60)
    until(lambda: kube.get("poddisruptionbudget", "db")["status"]["currentHealthy"], "the budget")

    site.probe.finds({"outcome": "fail", "code": "wedged", "remedy": "reboot"})
    site.agent.client.run()
    until(lambda: not kube.get("pod", "web"), "the eviction")
    assert "disruption budget" in until(lambda: site.agent.events("kubernetes-not-evicted"), "a refusal")[0].message
    until(lambda: site.agent.verdict().repair == "waiting: pods still use the node: default/db", "repair to wait")
    kube.patch("node", kube.node_name, {"spec": {"unschedulable": True}})
    kube.delete("poddisruptionbudget", "db")
    until(lambda: not kube.get("pod", "db"), "the second eviction", 60)
    until(lambda: "cordoned" in site.agent.verdict().repair, "repair to see the cordon")
    assert not reboot.runs
    kube.patch("node", kube.node_name, {"spec": {"unschedulable": False}})
    until(lambda: reboot.runs, "the reboot")
    assert [pod["metadata"]["labels"]["app"] for pod in kube.list("pod")] == ["logger"]

    site.agent.stop()
    assert UNHEALTHY in kube.taints()
    site.probe.mend()
    site.machine.reboot(uptime=1000)
    site.start()
    site.tainted({})


def mark(kube, name, namespace="default"):
    conditions = kube.get("pod", name, namespace)["status"].get("conditions", ())
    return next((each["status"] for each in conditions if each["type"] == "NodevetFault"), None)


def test_a_script_evicts_nothing_but_a_job_that_dies_of_its_fault_is_not_charged(kube, site):
    site.start(evict=True)
    kube.apply(kube.pod("web"))
    job(kube, "train", "until [ -e /tmp/die ]; do sleep 0.1; done; exit 1")
    kube.pod_becomes("web", "Running")
    first = until(lambda: running(kube, "train"), "the Job's pod", 60)[0]["metadata"]["name"]
    site.breaks()
    until(lambda: mark(kube, first) == mark(kube, "web") == "True", "the marks")
    kube.attempt("kubectl", "exec", first, "--", "touch", "/tmp/die")
    kube.pod_becomes(first, "Failed")
    site.mends()
    until(lambda: running(kube, "train"), "its replacement", 60)
    assert "failed" not in kube.get("job", "train")["status"]
    until(lambda: mark(kube, "web") == "False", "the mark to end")
    assert not [write for write in kube.writes() if "eviction" in write]


def test_critical_pods_and_a_ray_head_are_spared_and_hold_up_no_reboot(kube, site):
    reboot = Switch(site.agent.folder, "reboot")
    site.agent.options["volatile_state"] = False
    site.agent.tables["repair"] = {"reboot_command": [reboot.script], "every": "0.2s"}
    site.start(evict=True)
    kube.apply(kube.pod("dns", priorityClassName="system-cluster-critical"))
    for kind in ("head", "worker"):
        kube.apply(kube.pod(kind, labels={"ray.io/node-type": kind}))
    until(lambda: [pod["status"]["phase"] for pod in kube.list("pod")] == ["Running"] * 3, "three pods", 60)

    def left():
        return {pod["metadata"]["name"] for pod in kube.list("pod")}

    site.probe.finds({"outcome": "fail", "code": "worn", "remedy": "replace"})
    site.agent.client.run()
    until(lambda: left() == {"dns", "head"}, "the worker's eviction")
    # The taint's arrival may have both recorded again.
    dns, head = dict.fromkeys(event.message for event in site.agent.events("kubernetes-not-evicted"))
    assert "system-cluster-critical" in dns and "Ray" in head
    assert mark(kube, "dns") is mark(kube, "head") is None
    site.probe.finds({"outcome": "fail", "code": "wedged", "remedy": "reboot"})
    site.agent.client.run()
    until(lambda: reboot.runs, "the reboot")
    # A pod that has ended is deleted a moment later.
    assert [pod["metadata"]["name"] for pod in kube.list("pod") if pod["status"]["phase"] == "Running"] == ["dns"]
    assert "deletionTimestamp" not in kube.get("pod", "dns")["metadata"]


def test_a_shared_fault_keeps_new_pods_out_and_evicts_none(kube, site):
    site.agent.checks["probe"]["shared"] = True
    site.start(evict=True)
    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    site.breaks()
    site.shows("False")
    apply_in_vain(kube, kube.pod("next"), "taint")
    site.mends()
    kube.pod_becomes("next", "Running")
    assert not [write for write in kube.writes() if "pods" in write]


def test_a_replacement_is_evicted_in_its_turn_and_an_annotation_spares_a_pod(kube, site):
    nvml = site.with_gpus()
    site.agent.checks["probe"]["evict"] = True
    site.start(device_plugin=True, evict=True)
    kube.apply(kube.pod("keep") | {"metadata": {"name": "keep", "annotations": {"nodevet.io/evict": "false"}}})
    job(kube, "train", "echo $NVIDIA_VISIBLE_DEVICES; sleep 3600", gpus=1)
    kube.pod_becomes("keep", "Running")
    first = until(lambda: running(kube, "train"), "the Job's pod", 60)[0]["metadata"]["name"]
    held = until(lambda: kube.logs(first).strip(), "its GPU")
    nvml.xid([gpu["uuid"] for gpu in nvml.gpus].index(held), 95)
    until(lambda: [p for p in running(kube, "train") if p["metadata"]["name"] != first], "its replacement", 60)
    site.breaks()
    until(lambda: not running(kube, "train"), "the second eviction")
    assert "annotation" in until(lambda: site.agent.events("kubernetes-not-evicted"), "a word on `keep`")[0].message


def test_allocatable_falls_before_the_kubelet_says_so(kube, site):
    nvml = site.with_gpus()
    site.start(device_plugin=True)
    until(lambda: kube.node()["status"]["allocatable"].get("nvidia.com/gpu") == "8", "eight GPUs")
    kube.kubelet("stop")
    nvml.xid(3, 95)
    until(lambda: kube.node()["status"]["allocatable"]["nvidia.com/gpu"] == "7", "seven")
    assert not kube.taints()


def test_with_a_hub_nothing_is_evicted_without_its_permit(kube, site, lite_hub):
    lite_hub.start().enrol(site.agent)
    lite_hub.command("pause")
    site.agent.checks["probe"]["evict"] = True
    site.start(evict=True)
    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    site.breaks()
    until(lambda: [e for e in site.agent.events("kubernetes-not-evicted") if "paused" in e.message], "a refusal")
    assert UNHEALTHY in kube.taints() and "deletionTimestamp" not in kube.get("pod", "train")["metadata"]
    lite_hub.command("resume")
    until(lambda: not kube.get("pod", "train"), "the eviction", 90)
    assert [permit.node for permit in lite_hub.status().brake.permits] == [kube.node_name]


def test_a_capped_node_keeps_its_pods_until_an_operator_agrees(kube, lite_hub, site):
    hub = lite_hub.start(max_out=0)
    hub.enrol(site.agent).checks["probe"]["evict"] = True
    site.start(evict=True, patch=LONG_CAP_QUESTION)
    site.shows("True")
    until(lambda: hub.events("started"), "the hub")  # its events follow the welcome
    site.tainted({})
    kube.forget_requests()
    site.breaks()
    until(lambda: "nodevet fleet agree 1" in site.shows("True")["message"], "the condition to say why")
    until(lambda: "FaultCapped" in [event["reason"] for event in kube.list("event")], "the Event")
    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    assert "patch nodes 200" not in kube.writes()  # no taint, not even for a moment
    hub.command("agree", incident=1)
    site.tainted({UNHEALTHY: "NoSchedule"})
    until(lambda: site.agent.events("kubernetes-evicted"), "the eviction")
