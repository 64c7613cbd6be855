"""Evicts the pods that a fault hits, within their budgets."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nodevet import policy
from nodevet.agent.handle import AgentHandle, Disruption
from nodevet.model import Fault, Refused, Scope
from nodevet.runtime.backoff import backoff
from nodevet.schedulers.kubernetes.api_server import CONFLICT, NOT_FOUND, TOO_MANY, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.hits import find_hit, find_reason_to_spare, find_whole
from nodevet.schedulers.kubernetes.marking import AT_LEAST_EVERY, EVERY, PodMarker
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import HARD, allocatable_patch
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod, may_hold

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


class PodEvictor:
    """Evicts for the faults that ask for it, once the Node keeps replacements away and the pods' peers are marked."""

    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions, marker: PodMarker) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._marker = marker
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
        faults = [] if observing else policy.evictions(verdict)
        if not faults:
            self._seen = self._cause = None
            return
        about = [(fault.subject, fault.code, fault.remedy) for fault in faults]
        seen = about, rebooting, node.spec, node.status.allocatable, set(gpus.tainted)
        if seen == self._seen and now < self._due:
            return
        busy = await self._evict_hit_pods(node, faults, rebooting, gpus)
        self._repeats = self._repeats + 1 if seen == self._seen else 0
        self._seen = seen
        self._due = time.monotonic() + backoff(self._repeats, EVERY, AT_LEAST_EVERY / (4 if busy else 1))

    async def _evict_hit_pods(self, node: KubeNode, faults: list[Fault], rebooting: bool, gpus: WithheldGpus) -> bool:
        """Returns whether any pod must leave."""
        pods = [pod for pod in await self._api.pods() if pod.is_workload]
        cause = {(fault.subject, fault.code) for fault in faults}, rebooting, node.effect_of(self._options.taint)
        if cause != self._cause:  # a replacement that the last fault let in may be hit by the next
            self._cause = cause
            self._left_running.clear()
            self._owners.clear()
        if not self._owners:
            self._present = {pod.metadata.uid for pod in pods}
        by_holder = pods and not find_whole(faults, rebooting)
        running = [pod for pod in pods if pod.is_running]
        held = await gpus_by_pod(self._handle, self._options, self._api, running) if by_holder else {}
        leaving = []
        for pod in (pod for pod in pods if not pod.metadata.deletionTimestamp):
            devices = held.get(pod.key, ())
            if not (fault := find_hit(faults, devices, rebooting)):
                if doubt := next((each for each in faults if may_hold(devices, each.subject)), None):
                    await self._leave_running(pod, f"cannot tell whether it holds {doubt.subject}")
            elif why := find_reason_to_spare(pod, faults, rebooting):
                await self._leave_running(pod, why)
            elif not keeps_pods_away(node, faults, self._options, gpus):
                if node.effect_of(self._options.taint):
                    why = "the taint is soft for the GPU Operator, so it could come straight back"
                    await self._leave_running(pod, why)
            elif why := await self._find_reason_to_stay(pod):
                await self._leave_running(pod, why)
            else:
                leaving.append((pod, fault))
        if leaving:  # all marks come before any eviction, since one pod's end can end all the others
            await self._marker.before_eviction([pod for pod, _ in leaving])
        for pod, fault in leaving:
            await self._evict_pod(pod, fault)
        return any(find_hit(faults, held.get(pod.key, ()), rebooting) for pod in pods)

    async def _find_reason_to_stay(self, pod: Pod) -> str | None:
        owners = {owner.uid for owner in pod.metadata.ownerReferences}
        if pod.metadata.annotations.get(OPT_OUT, "").strip().lower() == "false":
            return f"its annotation {OPT_OUT} says so"
        if pod.metadata.uid not in self._present and owners & self._owners:
            return "it came back to this node in spite of the taint"
        if isinstance(answer := await self._handle.permit(Disruption.EVICT), Refused):
            return answer.reason
        return "the agent has gone into observe mode" if self._handle.settings.observing else None

    async def _evict_pod(self, pod: Pod, fault: Fault) -> None:
        # Asked again, since the marks took time.
        if (fault.subject, fault.code) not in [(f.subject, f.code) for f in policy.evictions(self._handle.verdict)]:
            return None
        if why := await self._find_reason_to_stay(pod):
            return await self._leave_running(pod, why)
        try:
            await self._api.evict(pod)
        except KubernetesError as error:
            if not error.status or (error.status == TOO_MANY and "disruption budget" not in str(error)):
                raise
            if error.status not in (NOT_FOUND, CONFLICT):
                await self._leave_running(pod, f"{error}; trying again")
        else:
            self._owners |= {owner.uid for owner in pod.metadata.ownerReferences}
            await self._handle.record_event("kubernetes-evicted", f"evicted pod {pod}: {fault.check}: {fault.message}")

    async def _leave_running(self, pod: Pod, why: str) -> None:
        if (pod.metadata.uid, why) not in self._left_running:
            self._left_running.add((pod.metadata.uid, why))
            await self._handle.record_event("kubernetes-not-evicted", f"left pod {pod} running: {why}")
