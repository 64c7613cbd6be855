"""Marks the pods that a fault hits, so that no Job counts their end, and evicts them within their budgets."""

import time
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.handle import AgentHandle, Disruption
from nodevet.model import Fault, Refused, Remedy, Scope, format_utc
from nodevet.runtime.backoff import backoff
from nodevet.schedulers.kubernetes.api_server import CONFLICT, NOT_FOUND, TOO_MANY, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import HARD, allocatable_patch, as_reason
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod, may_hold

POD_CONDITION = "NodevetFault"
UNMARK = {"type": POD_CONDITION, "$patch": "delete"}
EVERY, AT_LEAST_EVERY = 2.0, 60.0  # seconds between looks at the pods during a fault: at first, and in the end
OPT_OUT = "nodevet.io/evict"  # a pod's annotation, with the value "false"


class WithheldGpus(NamedTuple):
    """How faulty GPUs are kept from new pods, short of the Node's taint."""

    usable: Mapping[str, int]  # how many devices of each resource our plugin offers as healthy
    tainted: Collection[str]  # the GPUs that have a device taint


def keeps_pods_away(node: KubeNode, faults: list[Fault], options: KubernetesOptions, gpus: WithheldGpus) -> bool:
    """Whether the Node shows enough to keep a replacement away. One that the kubelet refused would count as failed."""
    if node.effect_of(options.taint) == HARD:
        return True
    if any(fault.scope is Scope.NODE for fault in faults):
        return False
    if options.dra_only:
        return all(fault.subject in gpus.tainted for fault in faults)
    return bool(gpus.usable) and not allocatable_patch(node, gpus.usable)


def find_reason_to_spare(pod: Pod, must_reboot: bool) -> str | None:
    """Why evicting the pod would do more harm than the fault does."""
    if pod.is_cluster_critical:  # if every node is tainted, an evicted CoreDNS has nowhere to go
        return "its priority class is system-cluster-critical"
    if pod.is_ray_head and not must_reboot:
        return "it is the head of a Ray cluster, which would end with it"
    return None


def _find_whole(faults: list[Fault], rebooting: bool) -> Fault | None:
    """The first fault that hits every pod."""
    return next((fault for fault in faults if fault.scope is Scope.NODE or (rebooting and fault.evicts)), None)


def _find_hit(faults: list[Fault], devices: Collection[str], rebooting: bool) -> Fault | None:
    return _find_whole(faults, rebooting) or next((fault for fault in faults if fault.subject in devices), None)


class PodEvictor:
    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._seen: object = None  # what the last look at the pods was for
        self._repeats = 0  # looks for the same
        self._due = 0.0
        self._cause: object = None
        self._left_running: set[tuple[str, str]] = set()  # pods and reasons that the history has already
        self._present: set[str] = set()  # the pods that were here before our first eviction
        self._owners: set[str] = set()  # of those that we evicted

    async def update(self, node: KubeNode, gpus: WithheldGpus) -> None:
        """Brings the pods in line with the verdict. It lists them on a change, and now and then during a fault."""
        verdict, rebooting, now = self._handle.verdict, self._handle.reboot_ahead(), time.monotonic()
        observing = self._handle.settings.observing  # a reload changes this a moment before the verdict
        faults = [] if observing or verdict.maintenance else policy.disruptions(verdict)
        about = [(fault.subject, fault.code, fault.remedy, fault.evicts) for fault in faults]
        seen = about, faults and (rebooting, node.spec, node.status.allocatable, set(gpus.tainted)), observing
        if seen == self._seen and (not faults or now < self._due):
            return
        busy = await self._mark_and_evict(node, faults, policy.evictions(verdict) if faults else [], rebooting, gpus)
        self._repeats = self._repeats + 1 if seen == self._seen else 0
        self._seen = seen
        self._due = time.monotonic() + backoff(self._repeats, EVERY, AT_LEAST_EVERY / (4 if busy else 1))

    async def _mark_and_evict(
        self, node: KubeNode, faults: list[Fault], evicting: list[Fault], rebooting: bool, gpus: WithheldGpus
    ) -> bool:
        """Marks the pods that `faults` hit, and evicts those that `evicting` hit. Returns whether any must leave."""
        pods = [pod for pod in await self._api.pods() if pod.is_workload]
        cause = {(fault.subject, fault.code) for fault in evicting}, rebooting, node.effect_of(self._options.taint)
        if cause != self._cause:  # a replacement that the last fault let in may be hit by the next
            self._cause = cause
            self._left_running.clear()
            self._owners.clear()
        if not self._owners:
            self._present = {pod.metadata.uid for pod in pods}
        by_holder = any(each and not _find_whole(each, rebooting) for each in (faults, evicting))
        running = [pod for pod in pods if pod.is_running]
        held = await gpus_by_pod(self._handle, self._options, self._api, running) if pods and by_holder else {}
        must_reboot = rebooting or any(fault.remedy is Remedy.REBOOT for fault in evicting)
        waiting = [pod for pod in pods if not pod.metadata.deletionTimestamp]
        for pod in waiting:  # all first: a pod that dies of the fault meanwhile is then not blamed either
            hit = _find_hit(faults, held.get(pod.key, ()), rebooting)
            await self._mark(pod, None if find_reason_to_spare(pod, must_reboot) else hit)
        for pod in waiting:
            devices = held.get(pod.key, ())
            if not (fault := _find_hit(evicting, devices, rebooting)):
                if doubt := next((each for each in evicting if may_hold(devices, each.subject)), None):
                    await self._leave_running(pod, f"cannot tell whether it holds {doubt.subject}")
            elif why := find_reason_to_spare(pod, must_reboot):
                await self._leave_running(pod, why)
            elif keeps_pods_away(node, evicting, self._options, gpus):
                await self._evict_pod(pod, fault)
            elif node.effect_of(self._options.taint):
                await self._leave_running(pod, "the taint is soft for the GPU Operator, so it could come straight back")
        return any(_find_hit(evicting, held.get(pod.key, ()), rebooting) for pod in pods)

    async def _mark(self, pod: Pod, fault: Fault | None) -> None:
        shown = pod.status.condition(POD_CONDITION)
        if shown and self._handle.settings.observing:
            await self._api.set_condition(pod, UNMARK)
            return
        if bool(fault) == bool(shown and shown.status == "True"):
            return
        condition = {
            "type": POD_CONDITION,
            "status": str(bool(fault)),
            "lastTransitionTime": format_utc(datetime.now(UTC)),
        }
        condition["reason"] = as_reason(fault.code) if fault else "FaultCleared"
        condition["message"] = f"{fault.check}: {fault.message}" if fault else ""
        await self._api.set_condition(pod, condition)

    async def _evict_pod(self, pod: Pod, fault: Fault) -> None:
        owners = {owner.uid for owner in pod.metadata.ownerReferences}
        if pod.metadata.annotations.get(OPT_OUT, "").strip().lower() == "false":
            return await self._leave_running(pod, f"its annotation {OPT_OUT} says so")
        if pod.metadata.uid not in self._present and owners & self._owners:
            return await self._leave_running(pod, "it came back to this node in spite of the taint")
        if isinstance(answer := await self._handle.permit(Disruption.EVICT), Refused):
            return await self._leave_running(pod, answer.reason)
        if self._handle.settings.observing:
            return await self._leave_running(pod, "the agent has gone into observe mode")
        try:
            await self._api.evict(pod)
        except KubernetesError as error:
            if not error.status or (error.status == TOO_MANY and "disruption budget" not in str(error)):
                raise
            if error.status not in (NOT_FOUND, CONFLICT):
                await self._leave_running(pod, f"{error}; trying again")
        else:
            self._owners |= owners
            await self._handle.record_event("kubernetes-evicted", f"evicted pod {pod}: {fault.check}: {fault.message}")

    async def _leave_running(self, pod: Pod, why: str) -> None:
        if (pod.metadata.uid, why) not in self._left_running:
            self._left_running.add((pod.metadata.uid, why))
            await self._handle.record_event("kubernetes-not-evicted", f"left pod {pod} running: {why}")
