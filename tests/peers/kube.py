"""A real one-node Kubernetes cluster in namespaces of its own. The fixture `kube` gives one, tidied after each test.

    with Kube() as kube:                       # about 10 s; Kube(status_period="10s", feature_gates="A=true")
        agent.options["node"] = kube.node_name
        agent.env |= kube.agent_env            # an admin too, but as a user whose requests are recorded
        agent.start(prefix=kube.prefix)        # sees the cluster's network and /var/lib/kubelet; its pid is ours
        kube.apply(kube.pod("train", gpus=2))
        kube.pod_becomes("train", "Running")
        kube.patch("node", kube.node_name, {"spec": {"unschedulable": True}})
        kube.patch("node", kube.node_name, {"status": {...}}, "status")
        kube.get("pod", "train"), kube.list("event"), kube.node(), kube.taints(), kube.condition("Ready")
        kube.kubelet("restart")
        with kube.frozen_api(): ...            # requests hang; under `stopped_api` they are refused
        kube.writes()                          # the agent's so far, as "patch nodes/status 200"

All but `kubectl`, `run` and `attempt` speak HTTP, and are cheap enough to poll. Inside, /run, /var/lib and /var/log are
private (`path` leads there from outside) and /tmp is shared. Pods use the host's network, and have only busybox.
"""

import contextlib
import ctypes
import http.client
import json
import os
import re
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode

from agents import until
from peers.programs import program

SANDBOX = Path(__file__).with_name("kube-sandbox")
STATE = "/run/kube-sandbox"
IMAGE = "localhost/busybox:sandbox"
_CLONE_NEWNET = 0x40000000
_GROUPS = "v1", "apps/v1", "batch/v1", "policy/v1", "rbac.authorization.k8s.io/v1", "flowcontrol.apiserver.k8s.io/v1"
_GROUPS += "admissionregistration.k8s.io/v1", "scheduling.k8s.io/v1", "coordination.k8s.io/v1"
_GROUPS += "resource.k8s.io/v1", "apiextensions.k8s.io/v1"
_PATCHES = {"strategic": "strategic-merge-patch+json", "merge": "merge-patch+json", "json": "json-patch+json"}
_KUBELETS_CONDITIONS = {"Ready", "MemoryPressure", "DiskPressure", "PIDPressure"}


class Kube:
    node_name = "sandbox-node"
    image = IMAGE
    launcher = SANDBOX
    env = {"KUBECONFIG": f"{STATE}/admin.kubeconfig", "KUBECACHEDIR": f"{STATE}/kubectl", "no_proxy": "*"}
    agent_env = env | {"KUBECONFIG": f"{STATE}/agent.kubeconfig"}

    def __init__(self, *, status_period="1s", feature_gates="", apis=""):
        program("kubernetes/bin/kubelet")
        self._settings = {"KUBE_SANDBOX_STATUS_PERIOD": status_period, "KUBE_SANDBOX_FEATURE_GATES": feature_gates}
        self._settings["KUBE_SANDBOX_APIS"] = apis

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            command = self.launcher, "sh", "-c", "echo ready; exec cat"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(command, env=os.environ | self._settings, **pipes))
            assert holder.stdout.readline() == b"ready\n", "the cluster did not start"
            self._init = _child(_child(holder.pid))
            self._enter = "nsenter", f"--target={self._init}", "--net", "--mount", "--uts"
            # Outside its process namespace, so that a test can signal what it starts; hence the /proc of our own.
            self.prefix = *self._enter, "unshare", "--mount-proc"
            # A socket belongs to the network of the thread that made it.
            self._insider = stack.enter_context(ThreadPoolExecutor(1, initializer=self._join_network))
            self._tls = ssl.create_default_context(cafile=self.path(f"{STATE}/pki/ca.crt"))
            self._token = self.path(f"{STATE}/pki/tokens.csv").read_text().partition(",")[0]
            self._kinds = self._discover()
            self._fresh = self.node()["metadata"]
            self.forget_requests()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def path(self, path):
        """The way from outside to a path inside."""
        return Path(f"/proc/{self._init}/root{path}")

    def attempt(self, *command, input=None):
        """Runs a program inside, with kubectl and helm on its PATH."""
        env = os.environ | self.env | {"PATH": f"{STATE}/bin:{os.environ['PATH']}"}
        env |= {f"HELM_{part}_HOME": f"{STATE}/helm" for part in ("CACHE", "CONFIG", "DATA")}
        words = [*self._enter, "--pid", "--ipc", "--cgroup", *map(str, command)]
        return subprocess.run(words, env=env, input=input or "", capture_output=True, text=True, timeout=90)

    def run(self, *command, input=None):
        done = self.attempt(*command, input=input)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *args, input=None):
        return self.run("kubectl", *args, input=input)

    def kubelet(self, action):
        """`restart`, `stop` or `start`. Pods keep running."""
        self.run("kubelet-ctl", action)

    @contextlib.contextmanager
    def frozen_api(self):
        self._signal_api("STOP")
        try:
            yield
        finally:
            self._signal_api("CONT")

    @contextlib.contextmanager
    def stopped_api(self):
        """Starting it again takes some 5 s."""
        self._signal_api("KILL")
        try:
            yield
        finally:
            self.run(SANDBOX, "--apiserver")

    @contextlib.contextmanager
    def refusing(self, resource, expression):
        """An admission policy denies the updates for which the CEL expression holds. It takes a second to start."""
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": [resource]}
        policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": f"!({expression})"}]}
        binding = {"policyName": "refuse", "validationActions": ["Deny"]}
        specs = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
        common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "refuse"}}
        for kind, spec in specs.items():
            self.apply(common | {"kind": kind, "spec": spec})
        try:
            yield
        finally:
            for kind in specs:
                self.delete(kind, "refuse")

    def request(self, method, path, body=None, *, content="json", token=None):
        """The status, and the answer: parsed, if it is JSON."""
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": f"application/{content}"}
        plain = self._insider.submit(socket.create_connection, ("127.0.0.1", 443), 30).result()
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
            connection.sock = self._tls.wrap_socket(plain, server_hostname="127.0.0.1")
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type", "") else text

    def url(self, kind, name="", subresource="", namespace="default"):
        """A kind is singular or plural, in any case."""
        group, plural, namespaced = self._kinds[kind.lower()]
        parts = group, namespaced and namespace and f"namespaces/{namespace}", plural, name, subresource
        return "/".join(filter(None, parts))

    def get(self, kind, name, namespace="default"):
        """None if there is none."""
        status, answer = self.request("GET", self.url(kind, name, namespace=namespace))
        return None if status == 404 else _accepted(status, answer)

    def list(self, kind, namespace="default", **query):
        """In every namespace, with None."""
        return _accepted(*self.request("GET", f"{self.url(kind, namespace=namespace)}?{urlencode(query)}"))["items"]

    def apply(self, manifest):
        meta = manifest["metadata"]
        url = self.url(manifest["kind"], meta["name"], namespace=meta.get("namespace", "default"))
        url += "?fieldManager=test&force=true"
        return _accepted(*self.request("PATCH", url, manifest, content="apply-patch+yaml"))

    def patch(self, kind, name, body, subresource="", *, namespace="default", how="strategic"):
        url = self.url(kind, name, subresource, namespace)
        return _accepted(*self.request("PATCH", url, body, content=_PATCHES[how]))

    def delete(self, kind, name="", namespace="default"):
        """With no name, all of that kind. Doesn't wait."""
        options = {"propagationPolicy": "Background"}
        status, answer = self.request("DELETE", self.url(kind, name, namespace=namespace), options)
        assert status < 300 or status == 404, answer

    def node(self):
        return self.get("node", self.node_name)

    def taints(self):
        return {taint["key"]: taint["effect"] for taint in self.node()["spec"].get("taints", ())}

    def condition(self, name):
        return next((each for each in self.node()["status"]["conditions"] if each["type"] == name), None)

    def pod(self, name, script="sleep 3600", *, gpus=0, resource="nvidia.com/gpu", labels=None, **spec):
        """A manifest for `apply`, or whose "spec" suits a template. Other keywords go into the spec."""
        container = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never"}
        container["command"] = ["sh", "-c", f"trap 'exit 143' TERM; ({script}) & wait $!"]  # process 1 ignores signals
        if gpus:
            container["resources"] = {"limits": {resource: gpus}}
        spec = {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1} | spec
        metadata = {"name": name, "labels": labels or {}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]} | spec}

    def pod_becomes(self, name, phase, namespace="default"):
        def reached():
            return (pod := self.get("pod", name, namespace)) and pod["status"]["phase"] == phase and pod

        return until(reached, f"the pod {name} to be {phase}", 60)

    def logs(self, name, namespace="default"):
        return _accepted(*self.request("GET", self.url("pod", name, "log", namespace)))

    def requests(self):
        """What `agent_env`'s user and all service accounts have asked since `tidy`, as "get nodes 200"."""
        entries = map(json.loads, self._audit().split(b"\n")[:-1])
        found = {}  # a watch is logged at its start and at its end
        recent = (each for each in entries if each["requestReceivedTimestamp"] > self._since)
        for entry in sorted(recent, key=lambda each: each["requestReceivedTimestamp"]):
            target = entry.get("objectRef") or {"resource": entry["requestURI"]}
            what = "/".join(filter(None, (target.get("resource"), target.get("subresource"))))
            found[entry["auditID"]] = f"{entry['verb']} {what} {entry.get('responseStatus', {}).get('code')}"
        return [*found.values()]

    def forget_requests(self):
        """By the time of their arrival, as a request is logged some time after its effect shows."""
        self._since = f"{datetime.now(UTC):%FT%T.%f}Z"

    def writes(self):
        return [each for each in self.requests() if not re.match("(get|list|watch) ", each)]

    def tidy(self):
        """Undoes what a test did in the namespace `default` and to the node. Stop its agents first."""
        self.kubelet("start")
        for kind in ("job", "daemonset", "deployment", "replicaset", "poddisruptionbudget", "pod"):
            self.delete(kind)
        for other in self.list("node"):
            if other["metadata"]["name"] != self.node_name:
                self.delete("node", other["metadata"]["name"])
        until(lambda: not self.list("pod") or self.delete("pod"), "the pods to go", 60)
        until(lambda: self.condition("Ready")["status"] == "True", "the kubelet", 60)
        node = self.node()
        metadata = {
            part: dict.fromkeys(node["metadata"].get(part, ())) | self._fresh.get(part, {})
            for part in ("labels", "annotations")
        }
        self.patch("node", self.node_name, {"metadata": metadata, "spec": {"taints": None, "unschedulable": None}})
        if added := {each["type"] for each in node["status"]["conditions"]} - _KUBELETS_CONDITIONS:
            gone = [{"type": name, "$patch": "delete"} for name in added]
            self.patch("node", self.node_name, {"status": {"conditions": gone}}, "status")
        until(lambda: not self.taints(), "the controller to lift its own taints")
        self.delete("event")
        self.forget_requests()

    def _audit(self):
        log = self.path(f"{STATE}/logs/audit.log")
        return log.read_bytes() if log.exists() else b""

    def _signal_api(self, name):
        self.run("sh", "-c", f"kill -{name} $(cat {STATE}/kube-apiserver.pid)")

    def _join_network(self):
        with open(f"/proc/{self._init}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0  # os.setns needs Python 3.12

    def _discover(self):
        kinds = {}
        for group in (*_GROUPS, *filter(None, self._settings["KUBE_SANDBOX_APIS"].split(","))):
            root = "/api/v1" if group == "v1" else f"/apis/{group}"
            for each in _accepted(*self.request("GET", root))["resources"]:
                if "/" not in each["name"]:
                    kinds[each["name"]] = kinds[each["kind"].lower()] = root, each["name"], each["namespaced"]
        return kinds


def _accepted(status, answer):
    assert status < 300, answer
    return answer


def _child(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
