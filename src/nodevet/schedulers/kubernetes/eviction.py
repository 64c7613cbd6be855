"""Evicts the pods that a fault hits, within their disruption budgets, and marked so that a Job doesn't count it."""

from collections.abc import Mapping
from datetime import UTC, datetime

from nodevet.agent.core import Agent
from nodevet.api.fleet import Disruption
from nodevet.model import Fault, Scope, stamp
from nodevet.schedulers.kubernetes.cluster import CONFLICT, NOT_FOUND, TOO_MANY, ApiServerError, Cluster
from nodevet.schedulers.kubernetes.marks import HARD, allocatable_patch, camel
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import Unanswered, holders

MARK = "NodevetFault"
OPT_OUT = "nodevet.io/evict"  # a pod's annotation, with the value "false"


def keeps_pods_away(node: KubeNode, faults: list[Fault], options: KubernetesOptions, usable: Mapping[str, int]) -> bool:
    """Until it does, a replacement could land here again, be refused by the kubelet, and count against its Job."""
    if node.effect_of(options.taint) == HARD:
        return True
    return bool(usable) and all(fault.scope is Scope.DEVICE for fault in faults) and not allocatable_patch(node, usable)


class PodEvictor:
    def __init__(self, agent: Agent, cluster: Cluster, options: KubernetesOptions) -> None:
        self._agent = agent
        self._cluster = cluster
        self._options = options
        self._spell: object = None
        self._told: set[tuple[str, str]] = set()
        self._present: set[str] = set()  # the pods that were here before our first eviction
        self._owners: set[str] = set()  # of those that we evicted

    async def look(self, node: KubeNode, faults: list[Fault], everything: bool, usable: Mapping[str, int]) -> bool:
        """Marks and evicts what `faults` hit, and unmarks the rest. Returns whether a pod that is hit remains."""
        pods = [pod for pod in await self._cluster.pods() if pod.is_workload]
        spell = {(fault.subject, fault.code) for fault in faults}, everything, node.effect_of(self._options.taint)
        if spell != self._spell:  # a replacement that came in good faith may be hit by the next fault
            self._spell, self._told, self._owners = spell, set(), set()
        if not self._owners:
            self._present = {pod.metadata.uid for pod in pods}
        hits = await self._hits(pods, faults, everything)
        waiting = [pod for pod in pods if not pod.metadata.deletionTimestamp]
        for pod in waiting:  # all first: a pod that dies of the fault meanwhile is then not blamed either
            await self._mark(pod, hits.get(pod.key))
        for pod in (pod for pod in waiting if pod.key in hits):
            if keeps_pods_away(node, faults, self._options, usable):
                await self._evict(pod, hits[pod.key])
            elif node.effect_of(self._options.taint):
                await self._spare(pod, "the taint is soft for the GPU Operator, so it could come straight back")
        return bool(hits)

    async def _hits(self, pods: list[Pod], faults: list[Fault], everything: bool) -> dict[tuple[str, str], Fault]:
        if not faults or not pods:
            return {}
        if whole := [fault for fault in faults if everything or fault.scope is Scope.NODE]:
            return {pod.key: whole[0] for pod in pods}
        try:
            held = await holders(self._agent, self._options)
        except Unanswered as error:
            raise ApiServerError(str(error)) from None
        return {pod.key: fault for pod in pods for fault in reversed(faults) if fault.subject in held.get(pod.key, ())}

    async def _mark(self, pod: Pod, fault: Fault | None) -> None:
        shown = pod.status.condition(MARK)
        if bool(fault) == bool(shown and shown.status == "True"):
            return
        condition = {"type": MARK, "status": str(bool(fault)), "lastTransitionTime": stamp(datetime.now(UTC))}
        condition["reason"] = camel(fault.code) if fault else "FaultCleared"
        condition["message"] = f"{fault.check}: {fault.message}" if fault else ""
        try:
            await self._cluster.set_condition(pod, condition)
        except ApiServerError as trouble:
            if trouble.status not in (NOT_FOUND, CONFLICT, 422):  # it has gone, or another has its name
                raise

    async def _evict(self, pod: Pod, fault: Fault) -> None:
        owners = {owner.uid for owner in pod.metadata.ownerReferences}
        if pod.metadata.annotations.get(OPT_OUT, "").strip().lower() == "false":
            return await self._spare(pod, f"its annotation {OPT_OUT} says so")
        if pod.metadata.uid not in self._present and owners & self._owners:
            return await self._spare(pod, "it came back to this node in spite of the taint")
        if refusal := await self._agent.permit(Disruption.EVICT):
            return await self._spare(pod, refusal)
        try:
            await self._cluster.evict(pod)
        except ApiServerError as trouble:
            if not trouble.status or (trouble.status == TOO_MANY and "disruption budget" not in str(trouble)):
                raise
            if trouble.status not in (NOT_FOUND, CONFLICT):
                await self._spare(pod, f"{trouble}; trying again")
        else:
            self._owners |= owners
            await self._agent.ledger.record_event(
                "kubernetes-evicted", f"evicted pod {pod}: {fault.check}: {fault.message}"
            )

    async def _spare(self, pod: Pod, why: str) -> None:
        if (pod.metadata.uid, why) not in self._told:
            self._told.add((pod.metadata.uid, why))
            await self._agent.ledger.record_event("kubernetes-not-evicted", f"left pod {pod} running: {why}")
