"""Removes all that we wrote to Kubernetes, from one Node or from all, with no agent."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial

from nodevet.agent.handle import NodeSettings, Withdrawal
from nodevet.runtime.backoff import backoff
from nodevet.schedulers.kubernetes import dra, gpu_clients, marks, patches
from nodevet.schedulers.kubernetes.api_server import CONFLICT, FORBIDDEN, NOT_FOUND, TOO_MANY, UNFINISHED, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions

AT_ONCE = 16  # requests
TRIES = 12
EVERY_NODE = "all nodes"  # stands for a node's name, where a list could not be read
Removal = tuple[str, Callable[[], Awaitable[None]]]  # a node's name, and a step that removes something from it


async def withdraw(settings: NodeSettings, options: KubernetesOptions, all_nodes: bool) -> list[Withdrawal]:
    async with contextlib.aclosing(ApiServer(settings.node, options)) as api:
        return await Withdrawer(api, options, all_nodes).run()


class Withdrawer:
    """One run of `nodevet withdraw`. A node that fails keeps no other from being cleaned."""

    def __init__(self, api: ApiServer, options: KubernetesOptions, all_nodes: bool) -> None:
        self._api = api
        self._options = options
        self._all_nodes = all_nodes
        self._removed: dict[str, list[str]] = defaultdict(list)
        self._problems: dict[str, str] = {}

    async def run(self) -> list[Withdrawal]:
        scope = EVERY_NODE if self._all_nodes else self._api.name
        for find in (self._find_on_nodes, self._find_rules, self._find_on_pods):
            found: dict[str, Removal] = {}  # by the object's uid; a list that breaks off still gives its first pages
            await self._attempt(scope, partial(find, found))
            queue = iter(found.values())
            await asyncio.gather(*(self._work_through(queue) for _ in range(AT_ONCE)))
        names = sorted({*self._removed, *self._problems} | (set() if self._all_nodes else {scope}))
        return [Withdrawal(name, tuple(self._removed[name]), self._problems.get(name, "")) for name in names]

    async def _work_through(self, queue: Iterable[Removal]) -> None:
        for node, remove in queue:
            await self._attempt(node, remove)

    async def _attempt(self, node: str, step: Callable[[], Awaitable[None]]) -> None:
        """Runs a step, again if another writer came first or the server is busy, and notes a failure."""
        for failures in range(TRIES):
            try:
                await step()
                return
            except KubernetesError as error:
                if error.status not in (CONFLICT, TOO_MANY) or failures == TRIES - 1:
                    self._problems.setdefault(node, str(error))
                    return
                await asyncio.sleep(error.retry_after + backoff(failures, 0.02, 1, jitter=0.5))

    async def _find_on_nodes(self, found: dict[str, Removal]) -> None:
        def take(node: KubeNode) -> None:
            if any(make(node) for make in self._node_patches()):
                found[node.metadata.uid] = node.metadata.name, partial(self._clean_node, node.metadata.name)

        if self._all_nodes:
            async for node in self._api.objects("nodes", KubeNode):
                take(node)
        else:
            take(await self._api.node())

    def _node_patches(self) -> list[Callable[[KubeNode], patches.Patch]]:
        return [
            partial(patches.lift_taints_patch, options=self._options),
            partial(patches.label_patch, wanted={}),
            partial(patches.preview_patch, would_taint=None, would_do=None),
            patches.lift_conditions_patch,
            gpu_clients.resume_patch,  # an agent may have ended in the middle of a reset
        ]

    async def _clean_node(self, name: str) -> None:
        try:
            node = await self._api.node(name)
            for make in self._node_patches():
                if patch := make(node):
                    before, node = node, await self._api.patch_node(patch, name)
                    self._removed[name] += _describe_removed(before, patch)
        except KubernetesError as error:
            if error.status != NOT_FOUND:  # else the autoscaler has taken it meanwhile
                raise

    async def _find_rules(self, found: dict[str, Removal]) -> None:
        if path := await self._api.find_resource(dra.GROUP, dra.RULES):
            for rule in await dra.our_rules(self._api, path, self._all_nodes):
                found[rule.metadata.uid] = rule.node, partial(self._delete_rule, path, rule)

    async def _delete_rule(self, path: str, rule: dra.DeviceTaintRule) -> None:
        await self._api.delete(f"{path}/{rule.metadata.name}")
        self._removed[rule.node].append(f"the taint of the device {rule.device.device}")

    async def _find_on_pods(self, found: dict[str, Removal]) -> None:
        """Finds the marked pods that run on. A pod that has ended, or is ending, needs its mark for its Job's count."""
        # A node's peer marks may be on any node's pods.
        anywhere = self._all_nodes or (self._options.marks_pods and self._options.mark_peers)
        fields = UNFINISHED if anywhere else f"spec.nodeName={self._api.name},{UNFINISHED}"
        try:
            async for pod in self._api.objects("pods", Pod, fieldSelector=fields):
                if not pod.status.condition(marks.POD_CONDITION) or pod.metadata.deletionTimestamp:
                    continue
                if self._all_nodes or pod.spec.nodeName == self._api.name:
                    found[pod.metadata.uid] = pod.spec.nodeName or EVERY_NODE, partial(self._unmark_pod, pod)
                elif self._api.name in marks.claims_on(pod):
                    found[pod.metadata.uid] = self._api.name, partial(self._drop_claim, pod)
        except KubernetesError as error:
            if error.status != FORBIDDEN or self._options.marks_pods:  # no other agent needs such a right
                raise

    async def _unmark_pod(self, pod: Pod) -> None:
        await self._api.set_condition(pod, marks.UNMARK)
        self._removed[pod.spec.nodeName or EVERY_NODE].append(f"the condition {marks.POD_CONDITION} of pod {pod}")

    async def _drop_claim(self, pod: Pod) -> None:
        """Takes this node out of a peer mark, and leaves the other nodes in. It reads the pod afresh for each try."""
        path, name, now = f"namespaces/{pod.metadata.namespace}/pods", self._api.name, datetime.now(UTC)
        async for fresh in self._api.objects(path, Pod, fieldSelector=f"metadata.name={pod.metadata.name}"):
            if name in marks.claims_on(fresh):
                mark = marks.peer_mark(marks.live_claims(fresh, now, without=name), now)
                if not await self._api.set_condition(fresh, mark, if_unchanged=True):
                    raise KubernetesError(f"pod {pod} keeps changing", CONFLICT)
                self._removed[name].append(f"its mark on pod {pod}")


def _describe_removed(node: KubeNode, patch: patches.Patch) -> Iterator[str]:
    if "spec" in patch:
        yield from (f"the taint {taint['key']}" for taint in node.spec.taints if taint not in patch["spec"]["taints"])
    yield from (f"the condition {each['type']}" for each in patch.get("status", {}).get("conditions", ()))
    for kind, shown in (("label", node.metadata.labels), ("annotation", node.metadata.annotations)):
        changes = patch["metadata"].get(f"{kind}s", {})
        yield from (f"the pause of {name}" for name, value in changes.items() if value)
        names = [name for name, value in changes.items() if name in shown and not value]
        yield from [f"{len(names)} {kind}s"] if len(names) > 2 else (f"the {kind} {name}" for name in names)
