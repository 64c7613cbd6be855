"""The few fields of Kubernetes' objects that we read. The rest is skipped unparsed, which keeps the agent small."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

Taint = dict[str, Any]  # whole, since other owners' are written back as they came
Item = TypeVar("Item")
CONDITION = "NodevetHealthy"
MARK = "nodevet: "  # starts the message of a condition of ours whose type others may use too


class Condition(Struct):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    lastTransitionTime: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.type == CONDITION or self.message.startswith(MARK)


class OwnerReference(Struct):
    kind: str = ""
    uid: str = ""


class ObjectMeta(Struct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resourceVersion: str = ""
    creationTimestamp: datetime | None = None
    deletionTimestamp: datetime | None = None  # the end of the grace period
    finalizers: list[str] = []
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    ownerReferences: list[OwnerReference] = []


class ResourceRequirements(Struct, frozen=True):
    limits: dict[str, Any] = {}
    claims: tuple[object, ...] = ()


class KubeContainer(Struct):
    resources: ResourceRequirements = ResourceRequirements()
    restartPolicy: str = ""  # `Always` makes an init container a sidecar


class KubeSpec(Struct, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    nodeName: str = ""
    priorityClassName: str = ""
    containers: tuple[KubeContainer, ...] = ()
    initContainers: tuple[KubeContainer, ...] = ()
    resourceClaims: tuple[object, ...] = ()


class ContainerStateTerminated(Struct, frozen=True):
    finishedAt: datetime | None = None


class ContainerState(Struct, frozen=True):
    terminated: ContainerStateTerminated = ContainerStateTerminated()


class ContainerStatus(Struct, frozen=True):
    state: ContainerState = ContainerState()


class KubeStatus(Struct, frozen=True):
    conditions: tuple[Condition, ...] = ()
    allocatable: dict[str, str] = {}
    phase: str = ""
    containerStatuses: tuple[ContainerStatus, ...] = ()
    initContainerStatuses: tuple[ContainerStatus, ...] = ()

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

    @property
    def is_waited_for(self) -> bool:
        """Whether a reboot or maintenance waits for its end. A cluster-critical pod would never go."""
        return self.is_workload and not self.is_cluster_critical

    @property
    def is_running(self) -> bool:
        return self.status.phase == "Running"

    @property
    def has_failed(self) -> bool:
        return self.status.phase == "Failed"

    @property
    def has_succeeded(self) -> bool:
        return self.status.phase == "Succeeded"

    def ended_by(self, now: datetime) -> datetime | None:
        """When it failed, if that is known. A pod that is being deleted counts as ending until its grace is over."""
        statuses = (*self.status.initContainerStatuses, *self.status.containerStatuses) if self.has_failed else ()
        ends = [end for each in statuses if (end := each.state.terminated.finishedAt)]
        end = max(ends, default=self.metadata.deletionTimestamp)
        return min(end, now) if end else None

    @property
    def is_cluster_critical(self) -> bool:
        return self.spec.priorityClassName == "system-cluster-critical"

    @property
    def is_ray_head(self) -> bool:
        return self.metadata.labels.get("ray.io/node-type") == "head"

    @property
    def limited_resources(self) -> set[str]:
        """The resources of which it still needs some, as it must for a device plugin's."""
        limits = (each.resources.limits for each in self._unfinished_containers)
        return {name for each in limits for name, amount in each.items() if str(amount) != "0"}

    @property
    def needs_claims(self) -> bool:
        """Whether it has DRA claims, unless only init containers that have finished used them."""
        used_up = any(each.resources.claims for each in self.spec.initContainers)
        in_use = any(each.resources.claims for each in self._unfinished_containers)
        return bool(self.spec.resourceClaims) and (in_use or not used_up)

    @property
    def _unfinished_containers(self) -> list[KubeContainer]:
        starting = (each for each in self.spec.initContainers if each.restartPolicy == "Always" or not self.is_running)
        return [*starting, *self.spec.containers]

    def __str__(self) -> str:
        return "/".join(self.key)


class ListMeta(Struct, frozen=True):
    next_page: str = field(name="continue", default="")


class ObjectList(Struct, Generic[Item]):
    """One page of a list."""

    metadata: ListMeta = ListMeta()
    items: list[Item] | None = None
