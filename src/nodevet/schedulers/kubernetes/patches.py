"""Pure functions that work out what a Node should show, as patches that touch only what is ours."""

import contextlib
import re
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from nodevet import policy
from nodevet.model import Hold, Remedy, State, Verdict, format_utc, one_line
from nodevet.schedulers.kubernetes.objects import CONDITION, KubeNode, Taint
from nodevet.schedulers.kubernetes.options import KubernetesOptions, belongs_to_kubernetes

# Annotations. They record what is ours, so that it can be removed without this node's configuration.
OUR_TAINT, PRESET_TAINTS, OUR_LABELS = "nodevet.io/taint", "nodevet.io/startup-taints", "nodevet.io/labels"
WOULD_TAINT, WOULD_DO = "nodevet.io/would-taint", "nodevet.io/would-do"  # a label and an annotation, of observe mode
NFD_LABELS = "nfd.node.kubernetes.io/feature-labels"
HARD, SOFT = "NoSchedule", "PreferNoSchedule"
KUBELET_REPORTS_WITHIN = timedelta(seconds=30)  # three times its usual period
Patch = dict[str, Any]


class NodeHealth(NamedTuple):
    status: str
    reason: str
    message: str


def as_reason(code: str) -> str:
    """A fault's code as Kubernetes spells a reason: `xid-79` gives `Xid79`."""
    return "".join(word.capitalize() for word in re.findall(r"[A-Za-z0-9]+", code)) or "Fault"


def find_sole_hold(verdict: Verdict) -> Hold | None:
    """The hold of a test or a repair, unless a start or a maintenance keeps work out anyway."""
    return None if verdict.starting or verdict.maintenance else verdict.closing_hold


def health_of(verdict: Verdict) -> NodeHealth:
    if stops := [fault for fault in verdict.faults if fault.stops_work]:
        first, more = stops[0], f"; and {len(stops) - 1} more" if stops[1:] else ""
        remedy = "" if verdict.remedy is Remedy.NONE else f"; remedy: {verdict.remedy}"
        message = f"{first.check}: {first.message} ({first.code} on {first.subject}{remedy}{more})"
        return NodeHealth("False", as_reason(first.code), one_line(message, 1000))
    if verdict.state is State.PENDING and (hold := find_sole_hold(verdict)):
        return NodeHealth("Unknown", as_reason(f"held-for-{hold.kind}"), ", ".join((hold.summary, *hold.subjects)))
    if verdict.state is State.PENDING:
        return NodeHealth("Unknown", "Maintenance" if verdict.maintenance else "Starting", verdict.reason)
    return NodeHealth("True", as_reason(verdict.state), verdict.reason or "all checks pass")


def taint_for(
    verdict: Verdict, options: KubernetesOptions, rebooting: bool = False, tainted_gpus: Collection[str] = ()
) -> str | None:
    """The key of the taint that the Node needs, if any. Our plugin or a device taint keeps pods off a faulty GPU."""
    held = verdict.closing_hold.subjects if verdict.closing_hold else ()
    out = {*held, *(fault.subject for fault in policy.obstacles(verdict))}
    by_device_taints = options.dra_only and out.issubset(tainted_gpus)
    gpus = () if options.device_plugin or by_device_taints else None
    if rebooting or not policy.may_start(msgspec.structs.replace(verdict, state=State.HEALTHY), gpus):
        return options.taint
    return None if policy.may_start(verdict, gpus) else options.pending_taint


def taint_patch(node: KubeNode, key: str | None, effect: str, options: KubernetesOptions) -> Patch:
    """Sets or removes our taint. The list is replaced whole, so the patch holds only for the version that was read."""
    ours = {options.taint, options.pending_taint, node.metadata.annotations.get(OUR_TAINT), *options.startup_taints}
    staying = {key, *options.startup_taints} if key else set()  # those stay until the node has passed
    taints: list[Taint] = []
    for taint in node.spec.taints:
        if taint["key"] not in ours:
            taints.append(taint)
        elif taint["key"] in staying:
            staying.remove(taint["key"])
            taints.append(taint | {"effect": effect})
    if key and all(taint["key"] != key for taint in taints):
        taints.append({"key": key, "effect": effect})
    presets = ",".join(taint["key"] for taint in taints if taint["key"] in options.startup_taints)
    return _taints_patch(node, taints, {OUR_TAINT: key, PRESET_TAINTS: presets or None})


def lift_taints_patch(node: KubeNode, options: KubernetesOptions) -> Patch:
    """Removes every taint of ours, also one that was set or taken over under another configuration."""
    annotations, defaults = node.metadata.annotations, KubernetesOptions()
    ours = {options.taint, options.pending_taint, *options.startup_taints, defaults.taint, defaults.pending_taint}
    ours |= {annotations.get(OUR_TAINT, ""), *annotations.get(PRESET_TAINTS, "").split(",")}
    theirs = [taint for taint in node.spec.taints if taint["key"] not in ours or belongs_to_kubernetes(taint["key"])]
    return _taints_patch(node, theirs, {OUR_TAINT: None, PRESET_TAINTS: None})


def _taints_patch(node: KubeNode, taints: list[Taint], records: Mapping[str, str | None]) -> Patch:
    recorded = all(node.metadata.annotations.get(name) == value for name, value in records.items())
    if recorded and taints == list(node.spec.taints):
        return {}
    metadata = {"resourceVersion": node.metadata.resourceVersion, "annotations": records}
    return {"metadata": metadata, "spec": {"taints": taints}}


def lift_conditions_patch(node: KubeNode, keep: Collection[str] = ()) -> Patch:
    """Removes our conditions, but for the types in `keep`. One that somebody else has since written is theirs."""
    ours = [each.type for each in node.status.conditions if each.is_ours]
    if not (gone := [{"type": name, "$patch": "delete"} for name in ours if name not in keep]):
        return {}
    return {"metadata": {"resourceVersion": node.metadata.resourceVersion}, "status": {"conditions": gone}}


def preview_patch(node: KubeNode, would_taint: str | None, would_do: str | None) -> Patch:
    """Sets or removes the label and the annotation that show what observe mode holds back."""
    if (node.metadata.labels.get(WOULD_TAINT), node.metadata.annotations.get(WOULD_DO)) == (would_taint, would_do):
        return {}
    return {"metadata": {"labels": {WOULD_TAINT: would_taint}, "annotations": {WOULD_DO: would_do}}}


def condition_patch(node: KubeNode, wanted: NodeHealth, now: datetime, name: str = CONDITION) -> Patch:
    # Conditions merge by type, so the kubelet's are safe. There is no heartbeat: a steady node writes nothing.
    shown = node.status.condition(name)
    if shown and (shown.status, shown.reason, shown.message) == wanted:
        return {}
    since = shown.lastTransitionTime if shown and shown.status == wanted.status else None
    times = {"lastHeartbeatTime": format_utc(now), "lastTransitionTime": since or format_utc(now)}
    return {"status": {"conditions": [{"type": name, **wanted._asdict(), **times}]}}


def allocatable_patch(node: KubeNode, usable: Mapping[str, int]) -> Patch:
    """Lowers `allocatable` seconds before the kubelet would. A pod placed here in that time would be refused."""
    shown = {name: int(count) for name, count in node.status.allocatable.items() if count.isdecimal()}
    fewer = {name: str(count) for name, count in usable.items() if shown.get(name, 0) > count}
    return {"status": {"allocatable": fewer}} if fewer else {}


def label_patch(node: KubeNode, wanted: Mapping[str, str]) -> Patch:
    """Sets our labels: those that have the value that we wrote, and that Node Feature Discovery doesn't claim."""
    shown, annotations, recorded = node.metadata.labels, node.metadata.annotations, dict[str, str]()
    with contextlib.suppress(msgspec.DecodeError):
        recorded = msgspec.json.decode(annotations.get(OUR_LABELS, "{}"), type=dict[str, str])
    # A named instance of it puts its name in front.
    claimed = ",".join(names for key, names in annotations.items() if key.endswith(NFD_LABELS)).split(",")
    ours = {name for name, value in recorded.items() if shown.get(name) == value and name not in claimed}
    kept = {name: value for name, value in wanted.items() if name in ours or name not in shown}
    changes = {name: kept.get(name) for name in (*ours, *kept) if kept.get(name) != shown.get(name)}
    if not changes and kept == recorded:
        return {}
    record = msgspec.json.encode(kept, order="sorted").decode() if kept else None
    metadata = {"labels": changes, "annotations": {OUR_LABELS: record}}
    return {"metadata": {"resourceVersion": node.metadata.resourceVersion, **metadata}}
