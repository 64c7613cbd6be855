"""Evicts the pods that a fault hits, within their disruption budgets. It marks them so that no Job counts that."""

from collections.abc import Mapping
from datetime import UTC, datetime

from nodevet.agent.handle import AgentHandle, Disruption
from nodevet.model import Fault, Refused, Scope, format_utc
from nodevet.schedulers.kubernetes.api_server import CONFLICT, NOT_FOUND, TOO_MANY, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import HARD, allocatable_patch, as_reason
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod

POD_CONDITION = "NodevetFault"
OPT_OUT = "nodevet.io/evict"  # a pod's annotation, with the value "false"


def keeps_pods_away(node: KubeNode, faults: list[Fault], options: KubernetesOptions, usable: Mapping[str, int]) -> bool:
    """Whether the Node shows enough to keep a replacement away. One that the kubelet refused would count as failed."""
    if node.effect_of(options.taint) == HARD:
        return True
    return bool(usable) and all(fault.scope is Scope.DEVICE for fault in faults) and not allocatable_patch(node, usable)


class PodEvictor:
    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._cause: object = None
        self._left_running: set[tuple[str, str]] = set()  # pods and reasons that the history has already
        self._present: set[str] = set()  # the pods that were here before our first eviction
        self._owners: set[str] = set()  # of those that we evicted

    async def evict(self, node: KubeNode, faults: list[Fault], all_pods: bool, usable: Mapping[str, int]) -> bool:
        """Marks and evicts the pods that `faults` hit, and unmarks the rest. Returns whether any was hit."""
        pods = [pod for pod in await self._api.pods() if pod.is_workload]
        cause = {(fault.subject, fault.code) for fault in faults}, all_pods, node.effect_of(self._options.taint)
        if cause != self._cause:  # a replacement that the last fault let in may be hit by the next
            self._cause = cause
            self._left_running.clear()
            self._owners.clear()
        if not self._owners:
            self._present = {pod.metadata.uid for pod in pods}
        hits = await self._find_hits(pods, faults, all_pods)
        waiting = [pod for pod in pods if not pod.metadata.deletionTimestamp]
        for pod in waiting:  # all first: a pod that dies of the fault meanwhile is then not blamed either
            await self._mark(pod, hits.get(pod.key))
        for pod in (pod for pod in waiting if pod.key in hits):
            if keeps_pods_away(node, faults, self._options, usable):
                await self._evict_pod(pod, hits[pod.key])
            elif node.effect_of(self._options.taint):
                await self._leave_running(pod, "the taint is soft for the GPU Operator, so it could come straight back")
        return bool(hits)

    async def _find_hits(self, pods: list[Pod], faults: list[Fault], all_pods: bool) -> dict[tuple[str, str], Fault]:
        if not faults or not pods:
            return {}
        if whole := [fault for fault in faults if all_pods or fault.scope is Scope.NODE]:
            return {pod.key: whole[0] for pod in pods}
        held = await gpus_by_pod(self._handle, self._options)
        return {pod.key: fault for pod in pods for fault in reversed(faults) if fault.subject in held.get(pod.key, ())}

    async def _mark(self, pod: Pod, fault: Fault | None) -> None:
        shown = pod.status.condition(POD_CONDITION)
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
