"""The few fields of Kubernetes' objects that we read. The rest is skipped unparsed, which keeps the agent small."""

from typing import Any, Generic, TypeVar

from msgspec import Struct, field

Taint = dict[str, Any]  # whole, since other owners' are written back as they came
Item = TypeVar("Item")


class Condition(Struct):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    lastTransitionTime: str | None = None


class OwnerReference(Struct):
    kind: str = ""
    uid: str = ""


class ObjectMeta(Struct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resourceVersion: str = ""
    deletionTimestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    ownerReferences: list[OwnerReference] = []


class KubeSpec(Struct, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    nodeName: str = ""
    priorityClassName: str = ""


class KubeStatus(Struct, frozen=True):
    conditions: tuple[Condition, ...] = ()
    allocatable: dict[str, str] = {}

    def condition(self, name: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == name), None)


class KubeNode(Struct):
    metadata: ObjectMeta
    spec: KubeSpec = KubeSpec()
    status: KubeStatus = KubeStatus()

    def effect_of(self, key: str) -> str:
        return next((str(taint["effect"]) for taint in self.spec.taints if taint["key"] == key), "")

    def older_than(self, other: "KubeNode") -> bool:
        ours, theirs = self.metadata.resourceVersion, other.metadata.resourceVersion
        return ours.isdecimal() and theirs.isdecimal() and int(ours) < int(theirs)


class Pod(Struct):
    metadata: ObjectMeta
    spec: KubeSpec = KubeSpec()
    status: KubeStatus = KubeStatus()

    @property
    def key(self) -> tuple[str, str]:
        return self.metadata.namespace, self.metadata.name

    @property
    def is_workload(self) -> bool:
        """Whether it is a user's work. A DaemonSet's pods, static ones and node-critical ones belong to the node."""
        if any(owner.kind == "DaemonSet" for owner in self.metadata.ownerReferences):
            return False
        static = "kubernetes.io/config.mirror" in self.metadata.annotations
        return not static and self.spec.priorityClassName != "system-node-critical"

    def __str__(self) -> str:
        return "/".join(self.key)


class ListMeta(Struct, frozen=True):
    next_page: str = field(name="continue", default="")


class ObjectList(Struct, Generic[Item]):
    """One page of a list."""

    metadata: ListMeta = ListMeta()
    items: list[Item] | None = None
