"""The real scheduler's refusals. It hears of a Node's change and of a new pod in no fixed order."""

import copy
import os

from agents import until


def is_refused(kube, name, why):
    until(lambda: why in _refusal(kube, name), f"the scheduler to refuse {name} for {why}")


def apply_in_vain(kube, pod, why):
    """Applies the pod once the scheduler has heard of the cause, as shown by twins that are too large to run."""
    (twin := copy.deepcopy(pod))["spec"]["containers"][0].setdefault("resources", {})["requests"] = {"cpu": 10**6}

    def has_heard():
        name = twin["metadata"]["name"] = f"twin-{os.urandom(4).hex()}"
        kube.apply(twin)
        refusal = until(lambda: _refusal(kube, name), "the scheduler")
        kube.delete("pod", name)
        return why in refusal

    until(has_heard, f"the scheduler to hear of {why}")
    kube.apply(pod)
    is_refused(kube, pod["metadata"]["name"], why)


def _refusal(kube, name):
    conditions = kube.get("pod", name)["status"].get("conditions", ())
    return "".join(each["message"] for each in conditions if each.get("reason") == "Unschedulable")
