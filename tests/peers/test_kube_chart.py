"""The Helm chart on the real cluster. The agent runs as the chart's own pod, with this Python mounted into busybox."""

import json
import re
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from agents import until
from gpu.standin import StandIn
from peers.kube import Kube
from peers.kube_jobs import DIES_ON_REQUEST, SpreadJobs, recipe

from nodevet.api.client import Client
from nodevet.cli import wiring

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/nodevet"
SPACE, NAME = "nodevet", "nodevet-agent"
UNHEALTHY = "nodevet.io/unhealthy"

_FOLDERS = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT / "src")}
_PYTHON = {f"python-{n}": path for n, path in enumerate(sorted(_FOLDERS)) if Path(path).exists()}
VOLUMES = [{"name": name, "hostPath": {"path": path}} for name, path in _PYTHON.items()]
MOUNTS = [{"name": name, "mountPath": path, "readOnly": True} for name, path in _PYTHON.items()]
ENV = [{"name": "PATH", "value": f"{Path(sys.executable).parent}:/bin"}]
QUICK = {"every": "0.5s", "fail_after": 1, "recover_after": 1}
VALUES = {
    "image": {"repository": "localhost/busybox", "tag": "sandbox", "pullPolicy": "Never"},
    "agent": {
        "config": {
            "agent": {"default_checks": False, "boot_grace": "0s"},
            "kubernetes": {"evict": True, "device_plugin": True, "startup_taints": ["example.org/new"]},
            "checks": {"gpu": {"kind": "gpu", **QUICK}},
        },
        "files": {
            "fan.sh": "#!/bin/sh\n! cat /host/run/fan 2>/dev/null\n",
            "conf.d/fan.toml": '[checks.fan]\nkind = "script"\ncommand = ["/etc/nodevet/fan.sh"]\n'
            'every = "1h"\nfail_after = 1\nrecover_after = 1\nevict = true\n',
        },
        "metrics": {"enabled": True},
        "tolerations": [],
        "securityContext": {"privileged": False},  # the sandbox refuses privileged pods
        "extraEnv": ENV,
        "extraVolumes": VOLUMES,
        "extraVolumeMounts": MOUNTS,
    },
}


def install(kube, *more):
    options = f"--namespace={SPACE}", "--create-namespace", "--values=-", *more
    kube.run("helm", "upgrade", "--install", "nodevet", CHART, *options, input=json.dumps(VALUES))


def ready_pod(kube):
    def ready():
        for pod in kube.list("pod", SPACE):
            for status in pod["status"].get("containerStatuses", ()):
                assert not status["restartCount"], status
                if status["ready"] and "deletionTimestamp" not in pod["metadata"]:
                    return pod
        return None

    return until(ready, "the agent's pod to be ready", 60)


@pytest.fixture(scope="module")
def kube_cluster():
    with Kube(feature_gates="DRADeviceTaints=true", apis="resource.k8s.io/v1alpha3") as kube:
        yield kube


@pytest.fixture(scope="module")
def cluster(kube_cluster):
    """With the chart installed on a node that is born tainted. Each test leaves it healthy."""
    kube = kube_cluster
    kube.run("mount", "--make-rshared", "/")  # as systemd does; the sandbox's mounts are cut off from the machine's
    taints = [{"key": key, "effect": "NoSchedule"} for key in (UNHEALTHY, "nodevet.io/pending", "example.org/new")]
    kube.patch("node", kube.node_name, {"spec": {"taints": taints}})
    install(kube)
    ready_pod(kube)
    until(lambda: not kube.taints(), "the agent to lift the taints")
    return kube


def in_agent(kube, *command):
    return kube.attempt("kubectl", "exec", f"--namespace={SPACE}", f"daemonset/{NAME}", "--", *command)


def agent_client(kube):
    return Client(kube.path("/run/nodevet/agent.sock"))


def test_it_taints_evicts_and_recovers_with_every_right_that_it_has_and_no_other(cluster):
    cluster.apply(cluster.pod("train"))
    cluster.pod_becomes("train", "Running")
    with agent_client(cluster) as client:
        cluster.path("/run/fan").write_text("the fan has stopped")
        client.run()
        until(lambda: cluster.taints() == {UNHEALTHY: "NoSchedule"}, "the taint")
        until(lambda: not cluster.get("pod", "train"), "the eviction")
        assert "the fan has stopped" in cluster.condition("NodevetHealthy")["message"]
        until(lambda: "Evicted" in [event["reason"] for event in cluster.list("event")], "the Event")
        cluster.path("/run/fan").unlink()
        client.run()
    until(lambda: not cluster.taints(), "the taint to go")
    until(lambda: cluster.condition("NodevetHealthy")["status"] == "True", "the condition")

    rules = cluster.get("clusterrole", NAME)["rules"] + cluster.get("role", NAME)["rules"]
    granted = {f"{verb} {what}" for rule in rules for verb in rule["verbs"] for what in rule["resources"]}
    on_gpu_faults = {"list resourceslices", "create devicetaintrules", "delete devicetaintrules"}
    with_an_operator = {"list clusterpolicies", "list nvidiadrivers", "list deviceconfigs"}
    used = {each[:-4] for each in cluster.requests() if "/apis/" not in each}  # discovery needs no right
    assert used == granted - on_gpu_faults - with_an_operator
    assert [each for each in cluster.requests() if each.endswith(("401", "403"))] == []
    doctor = in_agent(cluster, "nodevet", "doctor", "--json").stdout
    assert "sandbox-node is there" in doctor and "may not" not in doctor, doctor


def test_its_token_is_refused_beyond_its_node(cluster):
    token = in_agent(cluster, "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    cluster.apply(cluster.pod("theirs", nodeName="other"))

    def ask(method, url, body=None):
        content = "merge-patch+json" if method == "PATCH" else "json"
        status, answer = cluster.request(method, f"{url}?dryRun=All", body, content=content, token=token)
        return status, re.search("its own node|cannot|$", answer.get("message", ""))[0]

    label, url = {"metadata": {"labels": {"a": "b"}}}, cluster.url
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "theirs"}}
    event = {"metadata": {"name": "news"}, "involvedObject": {"kind": "Node", "name": "other"}}
    try:
        assert ask("PATCH", url("node", cluster.node_name), label) == (200, "")
        for request in (
            ("PATCH", url("node", "other"), label),
            ("PATCH", url("node", "other", "status"), label),
            ("PATCH", url("pod", "theirs", "status"), label),
            ("POST", url("event"), event),
        ):
            assert ask(*request) == (403, "its own node"), request
        evict = "POST", url("pod", "theirs", "eviction"), eviction
        until(lambda: ask(*evict) == (403, "its own node"), "the policy to know of the pod")
        for request in (
            ("DELETE", url("node", cluster.node_name)),
            ("DELETE", url("pod", "theirs")),
            ("POST", url("pod"), cluster.pod("new")),
            ("GET", url("secret", namespace=SPACE)),
            ("POST", url("event", namespace=SPACE), event),
        ):
            assert ask(*request) == (403, "cannot"), request
        assert cluster.request(*evict)[0] == 201  # others are not held back
    finally:
        cluster.request("DELETE", url("pod", "theirs"), {"gracePeriodSeconds": 0})
        cluster.delete("node", "other")
        for pod in cluster.list("pod", SPACE, fieldSelector="spec.nodeName!=sandbox-node"):
            cluster.request("DELETE", url("pod", pod["metadata"]["name"], namespace=SPACE), {"gracePeriodSeconds": 0})


@pytest.fixture
def jobs(cluster):
    yield (made := SpreadJobs(cluster))
    made.tidy()
    for pod in cluster.list("pod", SPACE, fieldSelector="spec.nodeName!=sandbox-node"):
        cluster.request(
            "DELETE", cluster.url("pod", pod["metadata"]["name"], namespace=SPACE), {"gracePeriodSeconds": 0}
        )


def test_on_other_nodes_its_token_may_write_only_peer_marks(cluster, jobs):
    token = in_agent(cluster, "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout
    plain, marked, hit = jobs.start("theirs", ["far"] * 3)
    cluster.apply(cluster.pod("lone", nodeName="far"))
    mark = {"type": "NodevetFault", "status": "True", "reason": "FaultOfPeer"}
    unmark = {"type": "NodevetFault", "$patch": "delete"}
    cluster.patch("pod", marked, {"status": {"conditions": [mark]}}, "status")
    cluster.patch("pod", hit, {"status": {"conditions": [mark | {"reason": "Xid79"}]}}, "status")

    def allowed(name, *conditions, metadata=None, **status):
        url = cluster.url("pod", name, "status") + "?dryRun=All"
        body = {"metadata": metadata or {}, "status": {"conditions": conditions, **status}}
        code, answer = cluster.request("PATCH", url, body, content="strategic-merge-patch+json", token=token)
        assert code == 200 or (code == 403 and "its own node" in answer["message"]), answer
        return code == 200

    assert allowed(plain, mark) and allowed(marked, mark | {"message": "renewed"}) and allowed(marked, unmark)
    assert not allowed("lone", mark)
    assert not allowed(hit, mark) and not allowed(hit, unmark)
    assert not allowed(plain, mark | {"reason": "Xid79"}) and not allowed(plain, mark | {"message": "x" * 2001})
    assert not allowed(plain, mark, {"type": "Ready", "status": "False"})
    assert not allowed(plain, mark, phase="Failed") and not allowed(plain, mark, message="new")
    assert not allowed(plain, mark, metadata={"labels": {"a": "b"}})
    assert not allowed(plain, mark, metadata={"finalizers": None})


def test_the_guard_in_a_pod_has_the_fault_found_and_the_peers_marked(cluster, jobs):
    ours = recipe(None)["spec"]
    pod = cluster.pod("x", volumes=[*VOLUMES, *ours["volumes"]])
    (container,) = ours["containers"]
    command = [*container["command"][:3], "sh", "-c", f"echo started; {DIES_ON_REQUEST}"]
    pod["spec"]["containers"][0] |= {
        "command": command,
        "env": ENV,
        "volumeMounts": [*MOUNTS, *container["volumeMounts"]],
    }
    pod["metadata"] = {"annotations": {"nodevet.io/evict": "false"}}
    guarded, peer = jobs.start("guarded", [cluster.node_name, "far"], pod=pod, **pod["metadata"])
    until(lambda: "started" in cluster.logs(guarded), "the command to start")
    cluster.path("/run/fan").write_text("the fan has stopped")  # its check runs only once an hour
    try:
        jobs.crash(guarded)
        (status,) = cluster.pod_becomes(guarded, "Failed")["status"]["containerStatuses"]
        assert status["state"]["terminated"]["exitCode"] == 75
        until(lambda: jobs.marked(peer), "the peer's mark")
        jobs.crash(peer)
        assert jobs.charged("guarded", guarded, peer) == 0
    finally:
        cluster.path("/run/fan").unlink()
        with agent_client(cluster) as client:
            client.clear("fan")  # a fault that has come back would need a second pass, an hour later
    until(lambda: not cluster.taints(), "the taint to go")


def test_its_token_may_taint_only_its_own_devices(cluster):
    token = in_agent(cluster, "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token").stdout
    own, url = cluster.node_name, cluster.url

    def rule(name, node, selector, effect="NoSchedule"):
        spec = {"deviceSelector": selector, "taint": {"key": UNHEALTHY, "effect": effect}}
        metadata = {"name": name, "annotations": {"nodevet.io/node": node}}
        return {"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": metadata, "spec": spec}

    def ask(method, *name, body=None):
        status, answer = cluster.request(method, url("devicetaintrule", *name), body, token=token)
        return "refused" if "its own node" in answer.get("message", "") else status

    assert ask("POST", body=rule("ours", own, {"pool": own, "device": "gpu-0"})) == 201
    assert ask("DELETE", "ours") == 200
    assert ask("POST", body=rule("all", own, {})) == "refused"
    assert ask("POST", body=rule("other", own, {"pool": "other"})) == "refused"
    assert ask("POST", body=rule("harsh", own, {"pool": own}, "NoExecute")) == "refused"
    cluster.apply(rule("theirs", "other", {"pool": "other"}))
    assert ask("DELETE", "theirs") == "refused"
    cluster.delete("devicetaintrule")


def test_a_driver_mounted_later_is_found_with_or_without_imex(cluster, tmp_path):
    nvml = StandIn(tmp_path / "usr/lib64")
    nvml.set_all(cluster=uuid.uuid4().bytes)
    cluster.path("/run/nvidia/driver").mkdir(parents=True)
    cluster.run("mount", "--bind", tmp_path, "/run/nvidia/driver")

    def label(name):
        return cluster.node()["metadata"]["labels"].get(f"nvidia.com/gpu.{name}")

    until(lambda: cluster.node()["status"]["allocatable"].get("nvidia.com/gpu") == "8", "the GPUs")
    until(lambda: label("clique"), "the labels")
    assert not label("imex-domain")
    (tmp_path / "etc/nvidia-imex").mkdir(parents=True)
    (tmp_path / "etc/nvidia-imex/nodes_config.cfg").write_text("10.0.0.1\n")
    until(lambda: label("imex-domain"), "the IMEX label")


def test_a_training_pod_that_is_not_root_gets_nvrxs_answer(cluster):
    ask = (
        "import grpc; from nodevet.api.nvhcd_pb2 import HealthCheckResponse as Answer;"
        "call = grpc.insecure_channel('unix:///run/nodevet/agent.sock')"
        ".unary_unary('/nvhcd.HealthCheckService/RunHealthCheck');"
        "import os; os.setuid(1000); print(Answer.FromString(call(b'')).success)"  # only root may read this Python
    )
    socket = {"name": "nodevet", "hostPath": {"path": "/run/nodevet/guests", "type": "Directory"}}
    pod = cluster.pod("launcher", f'python -c "{ask}"', volumes=[*VOLUMES, socket])
    mount = {"name": "nodevet", "mountPath": "/run/nodevet", "readOnly": True}
    pod["spec"]["containers"][0] |= {"env": ENV, "volumeMounts": [*MOUNTS, mount]}
    cluster.apply(pod)
    cluster.pod_becomes("launcher", "Succeeded")
    assert cluster.logs("launcher").split()[-1] == "True"


def test_probes_follow_the_agent_not_the_verdict_and_orphans_are_reaped(cluster):
    container = cluster.get("daemonset", NAME, SPACE)["spec"]["template"]["spec"]["containers"][0]
    *shell, probe = container["livenessProbe"]["exec"]["command"]
    with agent_client(cluster) as client:
        client.report("it rattles")
        assert in_agent(cluster, *shell, probe).returncode == 0
        metrics = cluster.run("curl", "-sS", f"http://198.18.0.10:{container['ports'][0]['containerPort']}/metrics")
        assert "nodevet_may_start 0" in metrics
        client.clear("operator")
    until(lambda: not cluster.taints(), "the taint to go")
    assert in_agent(cluster, *shell, probe.replace("agent.sock", "none.sock")).returncode == 1
    orphan = int(in_agent(cluster, "sh", "-c", "sleep 0.2 >/dev/null 2>&1 & echo $!").stdout)
    until(lambda: not cluster.path(f"/proc/{orphan}").exists(), "the orphan to be reaped")


def test_only_a_read_only_config_map_is_trusted_with_mode_0777(cluster, tmp_path):
    assert in_agent(cluster, "stat", "-c%a", "/etc/nodevet").stdout == "777\n"
    code = "import sys; from nodevet.config import trust; print(trust.find_trust_problem(sys.argv[1]) or '', end='')"
    (view := tmp_path / "a view").mkdir()
    for kind, access, trusted in (("configmap", "ro", True), ("configmap", "rw", False), ("empty-dir", "ro", False)):
        (source := tmp_path / access / f"volumes/kubernetes.io~{kind}/config").mkdir(parents=True)
        source.chmod(0o777)
        (source / "nodevet.toml").touch()
        script = f'mount -o bind,{access} "$1" "$2" && "$3" -c "$4" "$2/nodevet.toml"'
        said = cluster.run("unshare", "--mount", "sh", "-c", script, "sh", source, view, sys.executable, code)
        assert said == ("" if trusted else f"other users can write {view}; run chmod go-w on it")


def test_an_upgrade_replaces_the_pod_keeps_a_report_and_takes_rights_away(cluster):
    old = ready_pod(cluster)["metadata"]["name"]
    assert in_agent(cluster, "nodevet", "report", "it rattles").returncode == 0
    until(lambda: UNHEALTHY in cluster.taints(), "the taint")
    install(cluster, "--set=agent.config.kubernetes.evict=false")
    until(lambda: not cluster.get("pod", old, SPACE), "the old pod to go", 60)
    ready_pod(cluster)
    assert "pods/" not in json.dumps(cluster.get("clusterrole", NAME)["rules"])
    with agent_client(cluster) as client:
        assert [fault.message for fault in client.verdict().faults] == ["it rattles"]
        client.clear("operator")
    until(lambda: not cluster.taints(), "the new pod to lift the taint")


def test_observe_mode_lifts_the_taint_and_uninstalling_cleans_every_node(cluster):
    taints = [{"key": UNHEALTHY, "effect": "NoSchedule"}, {"key": "example.org/theirs", "effect": "NoSchedule"}]
    assert in_agent(cluster, "nodevet", "report", "it rattles").returncode == 0
    until(lambda: UNHEALTHY in cluster.taints(), "the taint")
    install(cluster, "--set=agent.config.agent.mode=observe")
    until(lambda: "nodevet.io/would-taint" in cluster.node()["metadata"]["labels"], "the label", 60)
    assert not cluster.taints() and not cluster.condition("NodevetHealthy")
    assert "it rattles" in cluster.kubectl("describe", "node")
    install(cluster)
    until(lambda: UNHEALTHY in cluster.taints(), "the taint", 60)
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "dead"}, "spec": {"taints": taints}})

    cluster.run("helm", "uninstall", "nodevet", f"--namespace={SPACE}")
    until(lambda: not cluster.list("pod", SPACE, fieldSelector="spec.nodeName=sandbox-node"), "the pods to go", 60)
    for node in cluster.list("node"):
        shown = json.dumps([node["spec"], node["status"].get("conditions"), node["metadata"] | {"managedFields": None}])
        assert "nodevet" not in shown.lower() and "nvidia" not in shown
    assert taints[1] in cluster.get("node", "dead")["spec"]["taints"]
    assert "nodevet" not in cluster.kubectl(
        "get", "clusterrole,clusterrolebinding,job,sa", "--all-namespaces", "-oname"
    )


def render(kube, *options):
    return kube.attempt("helm", "template", "nodevet", CHART, "--set=image.repository=example.org/nodevet", *options)


def objects(kube, *options):
    done = render(kube, "--no-hooks", *options)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def test_the_defaults_are_valid_but_for_the_privilege_that_this_cluster_refuses(kube_cluster):
    manifests = render(kube_cluster, "--namespace=default").stdout.replace(NAME, "defaults")
    done = kube_cluster.attempt("kubectl", "create", "--dry-run=server", "--filename=-", input=manifests)
    assert re.fullmatch(r"[^\n\[]*containers\[0\].securityContext.privileged: Forbidden: [a-z ]*\n", done.stderr)


def test_the_objects_follow_the_values(kube_cluster, tmp_path):
    observing = objects(kube_cluster, "--set=agent.config.agent.mode=observe,agent.config.kubernetes.evict=true")
    assert not [rule for rule in observing["ClusterRole"]["rules"] if "create" in rule["verbs"]]
    assert "PodMonitor" not in observing
    marking = "--set=agent.config.kubernetes.mark_pods=true"
    rights = json.dumps(objects(kube_cluster, marking)["ClusterRole"]["rules"])
    assert "pods/status" in rights and "pods/eviction" not in rights
    assert "FaultOfPeer" in render(kube_cluster, marking).stdout
    assert "FaultOfPeer" not in render(kube_cluster, f"{marking},agent.config.kubernetes.mark_peers=false").stdout
    assert "ValidatingAdmissionPolicy" not in objects(kube_cluster, "--kube-version=1.29.0")

    odd = 'a "b" \\ <c> é\n{{ .d }} $(E)'
    checks = {"gpu": {"count": 8}, "odd": {"kind": "script", "command": ["echo", odd], "env": {"A": odd}}}
    config = {"agent": {"history_events": 2_000_000}, "repair": {}, "checks": checks}
    values = {"config": config, "driverRoot": "/", "podMonitor": {"enabled": True}, "metrics": {"port": 9500}}
    (tmp_path / "values.json").write_text(json.dumps({"agent": values}))
    made = objects(kube_cluster, f"--values={tmp_path}/values.json")
    (tmp_path / "nodevet.toml").write_text(made["ConfigMap"]["data"]["nodevet.toml"].replace('= "/host"', '= "/"'))
    settings = wiring.load(tmp_path / "nodevet.toml")
    assert (settings.agent.history_events, settings.metrics.endpoint.port) == (2_000_000, 9500)
    assert (settings.checks["odd"].command[1], settings.checks["odd"].env) == (odd, {"A": odd})
    assert (settings.repair.reset_command, settings.repair.reboot_command[0]) == (None, "nsenter")
    pod, monitor = made["DaemonSet"]["spec"]["template"], made["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("image.repository=", "set image.repository"),
        ("agent.podMonitr.enabled=true", "podMonitr"),
        ("agent.config.kubernetes.Evict=true", "Evict"),
        ("agent.config.kubernetes.evict=yes", "evict"),
        ("agent.config.agent.root=/", "root"),
        ("agent.stateDir=state", "stateDir"),
        ("agent.maxUnavailable=0", "maxUnavailable"),
        ("agent.metrics.enabled=true,agent.config.metrics.plain_http=false", "not both"),
    ],
)
def test_bad_values_are_named(kube_cluster, value, said):
    done = render(kube_cluster, f"--set={value}")
    assert done.returncode and said in done.stderr, done.stderr
