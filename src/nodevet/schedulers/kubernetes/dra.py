"""Dynamic Resource Allocation: the devices that its drivers publish for this node, and our rules that taint them."""

import hashlib
from typing import NamedTuple

from msgspec import Struct

from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.objects import KubeNode, ObjectMeta
from nodevet.schedulers.kubernetes.patches import HARD

GROUP, SLICES, RULES = "resource.k8s.io", "resourceslices", "devicetaintrules"
DEVICE_TAINT = "nodevet.io/unhealthy"
# On our rules. The first is also a label, whose value is the name cut to a label's length.
RULE_NODE, RULE_SUBJECT = "nodevet.io/node", "nodevet.io/subject"
Attributes = dict[str, str]  # those of a device that are text, by their names without a domain


class DraDevice(NamedTuple):
    driver: str
    pool: str
    device: str


class _DeviceAttribute(Struct):
    string: str = ""


class _SliceDevice(Struct):
    name: str = ""
    attributes: dict[str, _DeviceAttribute] = {}
    basic: "_SliceDevice | None" = None  # holds the attributes in v1beta1


class _ResourcePool(Struct):
    name: str
    generation: int = 0


class _ResourceSliceSpec(Struct):
    driver: str
    pool: _ResourcePool
    devices: list[_SliceDevice] | None = None


class _ResourceSlice(Struct):
    spec: _ResourceSliceSpec


class _DeviceTaintSelector(Struct, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""


class _DeviceTaintRuleSpec(Struct, frozen=True):
    deviceSelector: _DeviceTaintSelector = _DeviceTaintSelector()


class DeviceTaintRule(Struct):
    metadata: ObjectMeta
    spec: _DeviceTaintRuleSpec = _DeviceTaintRuleSpec()

    @property
    def node(self) -> str:
        return self.metadata.annotations.get(RULE_NODE, "")

    @property
    def subject(self) -> str:
        return self.metadata.annotations.get(RULE_SUBJECT, "")

    @property
    def device(self) -> DraDevice:
        selector = self.spec.deviceSelector
        return DraDevice(selector.driver, selector.pool, selector.device)


async def published_devices(api: ApiServer) -> dict[DraDevice, Attributes]:
    """The devices of this node, from each pool's newest slices. Empty if the cluster has no such API."""
    if not (path := await api.find_resource(GROUP, SLICES)):
        return {}
    slices = [each.spec async for each in api.objects(path, _ResourceSlice, fieldSelector=f"spec.nodeName={api.name}")]
    slices.sort(key=lambda each: each.pool.generation)
    newest = {(each.driver, each.pool.name): each.pool.generation for each in slices}
    return {
        DraDevice(each.driver, each.pool.name, device.name): {
            name.rpartition("/")[2]: value.string for name, value in (device.basic or device).attributes.items()
        }
        for each in slices
        if each.pool.generation == newest[each.driver, each.pool.name]
        for device in each.devices or ()
    }


async def our_rules(api: ApiServer, path: str, all_nodes: bool = False) -> list[DeviceTaintRule]:
    selector = RULE_NODE if all_nodes else f"{RULE_NODE}={_shorten(api.name)}"
    rules = [rule async for rule in api.objects(path, DeviceTaintRule, labelSelector=selector)]
    return [rule for rule in rules if rule.node == api.name or (all_nodes and rule.node)]


def rule_name(node: str, device: DraDevice, subject: str, reason: str) -> str:
    digest = hashlib.sha256(" ".join((node, *device, subject, reason)).encode()).hexdigest()
    return f"nodevet-{_shorten(node)}-{digest[:12]}"


def new_rule(node: KubeNode, device: DraDevice, subject: str, reason: str) -> dict[str, object]:
    """A rule that keeps new claims off one device. It ends no pod, as NoExecute would in spite of its budget."""
    name = node.metadata.name
    metadata = {
        "name": rule_name(name, device, subject, reason),
        "labels": {RULE_NODE: _shorten(name)},
        "annotations": {RULE_NODE: name, RULE_SUBJECT: subject},
        # So that it goes when the Node does.
        "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid}],
    }
    taint = {"key": DEVICE_TAINT, "value": reason[:63], "effect": HARD}
    return {"metadata": metadata, "spec": {"deviceSelector": device._asdict(), "taint": taint}}


def _shorten(node: str) -> str:
    return node[:63].rstrip(".-")
