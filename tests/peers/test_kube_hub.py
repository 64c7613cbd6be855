"""The chart's hub on the real cluster, which has no pod network, DNS or volume claims: the host's stand in for them."""

import base64
import json

import pytest
import yaml
from agents import nodevet, until
from peers.postgres import Postgres
from peers.test_kube_chart import CHART, ENV, MOUNTS, SPACE, VALUES, VOLUMES, objects, render

NODE_IP, NAME = "198.18.0.10", "nodevet-hub"
ON = "--set=hub.enabled=true,hub.credentialsSecret=hub-keys,agent.fleet.secret=fleet"
HUB = {
    "hostNetwork": True,
    "notifySecret": "notify",
    "config": {"notify": {"webhook_file": "/etc/nodevet-notify/webhook", "group_for": "0.2s"}},
    "storage": {"volume": {"hostPath": {"path": "/var/lib/hub", "type": "DirectoryOrCreate"}}},
    "podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0},  # only root may read this Python
    "extraEnv": ENV,
    "extraVolumes": VOLUMES,
    "extraVolumeMounts": MOUNTS,
}


def secret(kube, name, **data):
    data = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
    kube.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": SPACE}, "data": data})


def install(kube, **hub):
    agent = VALUES["agent"] | {"fleet": {"endpoint": f"{NODE_IP}:7443"}, "files": {}}
    agent["config"] = {"agent": agent["config"]["agent"], "fleet": {"heartbeat": "0.5s"}}
    values = json.dumps(VALUES | {"agent": agent, "hub": HUB | hub})
    kube.run("helm", "upgrade", "--install", "nodevet", CHART, f"--namespace={SPACE}", ON, "--values=-", input=values)


def ready_hub(kube, but=""):
    def ready():
        for pod in kube.list("pod", SPACE, labelSelector="app.kubernetes.io/component=hub"):
            for status in pod["status"].get("containerStatuses", ()):
                assert not status["restartCount"], status
                if status["ready"] and pod["metadata"]["name"] != but:
                    return pod["metadata"]["name"]
        return None

    return until(ready, "the hub's pod to be ready", 60)


def test_the_charts_agent_reports_to_its_hub_on_sqlite_and_then_on_postgresql(kube_cluster, tmp_path):
    kube = kube_cluster
    kube.run("mount", "--make-rshared", "/")
    nodevet("hub", "credentials", tmp_path, f"--hub={NODE_IP}", "--fleet-token", check=True)
    kube.kubectl("create", "namespace", SPACE)
    secret(kube, "hub-keys", **{path.name: path.read_text() for path in (tmp_path / "hub").iterdir()})
    secret(
        kube, "fleet", **{path.name: path.read_text() for path in [tmp_path / "ca.crt", *tmp_path.glob("*/*.token")]}
    )
    secret(kube, "notify", webhook="http://127.0.0.1:8080/nobody-listens")
    install(kube)

    def run(where, *words):
        return kube.kubectl("exec", f"--namespace={SPACE}", where, "--", "nodevet", *words)

    def shows(pod, state):
        def states():
            return [
                (node["node"], node["state"]) for node in json.loads(run(pod, "fleet", "status", "--json"))["nodes"]
            ]

        until(lambda: states() == [(kube.node_name, state)], f"the hub to show {state}", 90)

    with Postgres() as postgres:  # it starts while the pods do
        shows(first := ready_hub(kube), "healthy")
        until(lambda: kube.get("daemonset", "nodevet-agent", SPACE)["status"]["numberReady"], "the agent's pod")
        run("daemonset/nodevet-agent", "report", "it rattles")
        until(lambda: "cannot notify webhook-1" in kube.logs(first, SPACE), "the hub to try its webhook")
        assert kube.path("/var/lib/hub/hub.db").exists()

        postgres.folder.chmod(0o755)  # the hub has no capabilities
        secret(kube, "postgres", url=postgres.new_database().replace(str(postgres.folder), "/pg"))
        volumes = [*VOLUMES, {"name": "pg", "hostPath": {"path": str(postgres.folder)}}]
        mounts = [*MOUNTS, {"name": "pg", "mountPath": "/pg"}]
        install(kube, database={"secret": "postgres"}, extraVolumes=volumes, extraVolumeMounts=mounts)
        shows(second := ready_hub(kube, but=first), "unhealthy")  # on a node that is tainted by now
        assert "with PostgreSQL" in kube.logs(second, SPACE)


@pytest.mark.parametrize("more", ["hub.storage.className=fast", "hub.replicas=3,hub.database.secret=postgres"])
def test_the_api_server_accepts_the_hub_at_the_restricted_security_level(kube_cluster, more):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    kube_cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}})
    done = render(kube_cluster, "--namespace=strict", ON, f"--set={more}")
    made = [each for each in yaml.safe_load_all(done.stdout) if each and each["metadata"]["name"] == NAME]
    claims = ["PersistentVolumeClaim"] * ("storage" in more)
    assert sorted(each["kind"] for each in made) == ["ConfigMap", "Deployment", *claims, "Service"]
    assert "nodevet-hub.strict.svc:7443" in done.stdout
    create = "create", "--dry-run=server", "--warnings-as-errors", "--filename=-"
    kube_cluster.kubectl(*create, input=yaml.safe_dump_all(made))


def test_the_service_and_the_monitor_find_the_hubs_port(kube_cluster):
    made = objects(kube_cluster, ON, "--set=hub.podMonitor.secret=reader")
    pod, service, monitor = made["Deployment"]["spec"]["template"], made["Service"]["spec"], made["PodMonitor"]["spec"]
    assert service["selector"] == monitor["selector"]["matchLabels"]
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    port = pod["spec"]["containers"][0]["ports"][0]["name"]
    assert service["ports"][0]["targetPort"] == monitor["podMetricsEndpoints"][0]["port"] == port


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("hub.replicas=2", "need PostgreSQL"),
        ("hub.credentialsSecret=", "set hub.credentialsSecret"),
        ("agent.fleet.secret=", "set agent.fleet.secret"),
        ("hub.enabled=false", "needs agent.fleet.endpoint"),
        ("hub.config.hub.database=postgresql://me:s3cret@db/fleet", "database"),
        ("hub.config.notify.urls=slack://s3cret", "urls"),
    ],
)
def test_bad_values_are_named(kube_cluster, value, said):
    done = render(kube_cluster, ON, f"--set={value}")
    assert done.returncode and said in done.stderr and "s3cret" not in done.stderr, done.stderr
