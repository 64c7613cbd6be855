"""Works out which fault hits which pod, for marking and for eviction."""

from collections.abc import Collection

from nodevet import policy
from nodevet.agent.handle import AgentHandle
from nodevet.model import Fault, Remedy, Scope
from nodevet.schedulers.kubernetes.objects import Pod


def disruptions(handle: AgentHandle) -> list[Fault]:
    """The faults that concern running pods."""
    observing = handle.settings.observing  # a reload changes this a moment before the verdict
    return [] if observing or handle.verdict.maintenance else policy.disruptions(handle.verdict)


def find_whole(faults: list[Fault], rebooting: bool) -> Fault | None:
    """The first fault that hits every pod."""
    return next((fault for fault in faults if fault.scope is Scope.NODE or (rebooting and fault.evicts)), None)


def find_hit(faults: list[Fault], devices: Collection[str], rebooting: bool) -> Fault | None:
    """The first fault that hits a pod with these devices."""
    return find_whole(faults, rebooting) or next((fault for fault in faults if fault.subject in devices), None)


def find_reason_to_spare(pod: Pod, faults: list[Fault], rebooting: bool) -> str | None:
    """Why evicting the pod would do more harm than the faults do."""
    if pod.is_cluster_critical:  # if every node is tainted, an evicted CoreDNS has nowhere to go
        return "its priority class is system-cluster-critical"
    if pod.is_ray_head and not (rebooting or any(each.evicts and each.remedy is Remedy.REBOOT for each in faults)):
        return "it is the head of a Ray cluster, which would end with it"
    return None
