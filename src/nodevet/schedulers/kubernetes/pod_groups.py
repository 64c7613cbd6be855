"""Tells which pods belong to one job."""

from msgspec import Struct

from nodevet.schedulers.kubernetes.objects import Pod

OPT_OUT = "nodevet.io/mark-peers"  # a pod's annotation, with the value "false"
_JOBSET, _KUBEFLOW = "jobset.sigs.k8s.io/", "training.kubeflow.org/"
# The label that names a job, which the chart's admission policy lists too; then those that tell its runs apart.
_JOB_LABELS = (
    (f"{_JOBSET}jobset-name", f"{_JOBSET}jobset-uid", f"{_JOBSET}restart-attempt"),
    (f"{_KUBEFLOW}job-name", f"{_KUBEFLOW}operator-name"),
    ("kueue.x-k8s.io/pod-group-name",),
)
_OWNER_LABELS = "batch.kubernetes.io/controller-uid", "controller-uid"  # the second before Kubernetes 1.27
_SERVICES = "ReplicaSet", "StatefulSet", "ReplicationController"


class PodGroup(Struct, frozen=True):
    """The pods of one job: those of a namespace that a label selector finds, and that have the owner, if one is set."""

    namespace: str
    selector: str
    owner: str = ""

    def includes(self, pod: Pod) -> bool:
        """Whether a pod that the selector found is one of them."""
        owned = not self.owner or any(each.uid == self.owner for each in pod.metadata.ownerReferences)
        return owned and _may_have_peers(pod)


def find_group(pod: Pod) -> PodGroup | None:
    """The widest job that the pod is part of."""
    namespace, labels = pod.metadata.namespace, pod.metadata.labels
    if not _may_have_peers(pod):
        return None
    for keys in _JOB_LABELS:
        if labels.get(keys[0]):
            return PodGroup(namespace, ",".join(f"{key}={labels[key]}" for key in keys if key in labels))
    if job := next((owner.uid for owner in pod.metadata.ownerReferences if owner.kind == "Job"), None):
        # A Job with `manualSelector` sets no label, so its whole namespace is read.
        return PodGroup(namespace, next((f"{key}={job}" for key in _OWNER_LABELS if labels.get(key) == job), ""), job)
    return None


def _may_have_peers(pod: Pod) -> bool:
    serves = any(owner.kind in _SERVICES for owner in pod.metadata.ownerReferences)
    return pod.is_workload and not serves and pod.metadata.annotations.get(OPT_OUT, "").strip().lower() != "false"
