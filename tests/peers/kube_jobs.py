"""Jobs whose pods are spread over Nodes. Only one Node has a kubelet; for the others, the test writes the status."""

import re
from datetime import UTC, datetime
from pathlib import Path

import yaml
from agents import until

PAGE = Path(__file__).resolve().parents[2] / "docs/schedulers/kubernetes-jobs.md"
DIES_ON_REQUEST = "until [ -e /tmp/die ]; do sleep 0.1; done; exit 1"


def recipe(kind):
    """The manifest of this kind in the manual. None gives the part of a pod."""
    blocks = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return next(each for block in blocks for each in yaml.safe_load_all(block) if each.get("kind") == kind)


class SpreadJobs:
    def __init__(self, kube):
        self.kube = kube
        self._namespaces = {"default"}
        self._nodes = {kube.node_name}

    def start(self, name, nodes, *, spec=None, pod=None, namespace="default", **metadata):
        """The manual's Indexed Job, with a pod on each of these nodes. Returns their names, by index."""
        template = {"metadata": metadata, "spec": (pod or self.kube.pod(name, DIES_ON_REQUEST))["spec"]}
        template["spec"]["schedulerName"] = "the-test"
        size = {"completionMode": "Indexed", "completions": len(nodes), "parallelism": len(nodes)}
        spec = (spec or recipe("Job")["spec"]) | size | {"template": template}
        self._namespaces.add(namespace)
        self.kube.apply(recipe("Job") | {"metadata": {"name": name, "namespace": namespace}, "spec": spec})
        until(lambda: len(self.pods(name, namespace)) == len(nodes), "the Job's pods", 60)
        names = self.pods(name, namespace)
        for each, node in zip(names, nodes, strict=True):
            self.place(each, node, namespace)
        for each in names:
            self.kube.pod_becomes(each, "Running", namespace)
        return names

    def pods(self, job, namespace="default"):
        return sorted(
            pod["metadata"]["name"] for pod in self.kube.list("pod", namespace, labelSelector=f"job-name={job}")
        )

    def place(self, name, node, namespace="default"):
        if node not in self._nodes:
            self._nodes.add(node)
            self.kube.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}})
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        assert self.kube.request("POST", self.kube.url("pod", name, "binding", namespace), binding)[0] == 201
        if node != self.kube.node_name:
            self.kube.patch("pod", name, {"status": {"phase": "Running"}}, "status", namespace=namespace)

    def crash(self, name, when=None):
        """Has the pod's container exit 1."""
        if self.kube.get("pod", name)["spec"]["nodeName"] == self.kube.node_name:
            self.kube.attempt("kubectl", "exec", name, "-c", "main", "--", "touch", "/tmp/die")
            return
        ended = {"terminated": {"exitCode": 1, "finishedAt": f"{when or datetime.now(UTC):%FT%TZ}"}}
        status = {"phase": "Failed", "containerStatuses": [{"name": "main", "state": ended}]}
        self.kube.patch("pod", name, {"status": status}, "status")

    def condition(self, name, namespace="default"):
        conditions = self.kube.get("pod", name, namespace)["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] == "NodevetFault"), None)

    def marked(self, *names):
        return all((each := self.condition(name)) and each["status"] == "True" for name in names)

    def claimants(self, name):
        return re.findall(r"(\S+) \(until", (self.condition(name) or {}).get("message", ""))

    def charged(self, job, *names):
        """How many failures the Job has counted, once its controller has dealt with these pods."""

        def dealt_with():
            pods = [self.kube.get("pod", name) for name in names]
            status = self.kube.get("job", job)["status"]
            waiting = any(pod and pod["metadata"].get("finalizers") for pod in pods)
            return not waiting and not status.get("uncountedTerminatedPods") and [status.get("failed", 0)]

        return until(dealt_with, "the Job to count", 60)[0]

    def failure(self, job):
        """The condition that says why the Job fails, or None."""
        conditions = self.kube.get("job", job)["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] in ("FailureTarget", "Failed")), None)

    def tidy(self):
        """No kubelet confirms the deletion of the other Nodes' pods."""
        for namespace in self._namespaces:
            self.kube.delete("job", namespace=namespace)
            self.kube.delete("replicaset", namespace=namespace)
            url = f"{self.kube.url('pod', namespace=namespace)}?fieldSelector=spec.nodeName!={self.kube.node_name}"
            self.kube.request("DELETE", url, {"gracePeriodSeconds": 0})
        for node in self._nodes - {self.kube.node_name}:
            self.kube.delete("node", node)
