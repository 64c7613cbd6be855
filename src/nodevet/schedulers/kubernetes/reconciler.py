"""Keeps the Node true to the verdict. It watches its own Node, so while nothing changes it asks and writes nothing."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime

from nodevet import policy
from nodevet.agent.handle import AgentHandle, RepairAttempt
from nodevet.model import Decision, Granted, Refused, Remedy, Scope, Subject
from nodevet.runtime.backoff import backoff
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes import gpu_clients, patches
from nodevet.schedulers.kubernetes.api_server import CONFLICT, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError, Retries
from nodevet.schedulers.kubernetes.events import EventRecorder
from nodevet.schedulers.kubernetes.eviction import PodEvictor
from nodevet.schedulers.kubernetes.gpu_operator import GpuOperator
from nodevet.schedulers.kubernetes.objects import KubeNode
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod
from nodevet.schedulers.kubernetes.plugin.offers import offers_by_resource

GPU_OPERATOR = "gpu-operator"
EVERY = 5.0  # seconds between comparisons, which cost no request: a label can change while the verdict doesn't
EVICT_EVERY, EVICT_AT_LEAST_EVERY = 2.0, 60.0
PACE = 1.0  # seconds between writes after a burst: another controller may be undoing them
BURST = 30


class KubernetesReconciler:
    def __init__(self, handle: AgentHandle, options: KubernetesOptions) -> None:
        self._handle = handle
        self._options = options
        self._api = ApiServer(handle.settings.node, options)
        self._recorder = EventRecorder(handle, self._api, self._known_node)
        self._node: KubeNode | None = None
        self._node_known = asyncio.Event()
        self._changed = asyncio.Event()  # the Node or the verdict
        self._node_updated = asyncio.Event()
        self._health: tuple[object, patches.NodeHealth] | None = None  # its cause, and the words that it first had
        self._write_limit = TokenBucket(BURST, PACE)
        self._operator = GpuOperator()
        self._in_operators_maintenance = False

    async def reconcile(self) -> None:
        loops = [self._watch_node(), self._watch_verdict(), self._update_node(), self._recorder.run()]
        if self._options.evict:
            loops.append(self._evict_pods())
        if self._options.device_plugin:
            from nodevet.schedulers.kubernetes.plugin.server import serve

            loops.append(serve(self._handle, self._options))
        async with contextlib.aclosing(self._api), asyncio.TaskGroup() as group:
            for each in loops:
                group.create_task(each)

    async def may_repair(self, attempt: RepairAttempt) -> Decision:
        one_gpu = attempt.remedy is Remedy.RESET_GPU
        try:
            node = await self._api.node()
            if node.spec.unschedulable:
                return Refused("somebody has cordoned the node")
            if not (node.effect_of(self._options.taint) or (one_gpu and self._options.device_plugin)):
                return Refused("the node is not tainted yet")
            if one_gpu:
                held = await gpus_by_pod(self._handle, self._options)
                doubtful = {key for key, gpus in held.items() if not all(map(Subject.is_gpu, gpus))}
                users = ["/".join(key) for key, gpus in held.items() if attempt.subject in gpus or key in doubtful]
            else:
                users = [str(pod) for pod in await self._api.pods() if pod.is_workload]
        except KubernetesError as error:
            return Refused(str(error))
        if not users:
            return Granted()
        more = f" and {len(users) - 3} more" if len(users) > 3 else ""
        return Refused(f"pods still use {attempt.subject if one_gpu else 'the node'}: {', '.join(users[:3])}{more}")

    async def pause_gpu_clients(self) -> bool:
        return await gpu_clients.pause_clients(self._api)

    async def resume_gpu_clients(self) -> None:
        async with contextlib.aclosing(ApiServer(self._api.name, self._options)) as api:  # ours closes at a stop
            await gpu_clients.resume_clients(api)

    async def _known_node(self) -> KubeNode:
        await self._node_known.wait()
        assert self._node
        return self._node

    def _take_node(self, node: KubeNode) -> None:
        # The watch and the answers to our own writes can overtake each other.
        if self._node and node.older_than(self._node):
            return
        self._node = node
        self._node_known.set()
        self._changed.set()

    async def _watch_node(self) -> None:
        retries = Retries(self._handle, "watch the Node")
        while True:
            try:
                self._node = await self._api.node()  # whatever its version: etcd may have been restored
                self._take_node(self._node)
                async for node in self._api.watch():
                    await retries.succeeded()
                    self._take_node(node)
                await asyncio.sleep(PACE)
            except KubernetesError as error:
                await asyncio.sleep(await retries.failed(error))

    async def _watch_verdict(self) -> None:
        async for _ in self._handle.verdicts():
            self._changed.set()

    async def _update_node(self) -> None:
        retries = Retries(self._handle, "update the Node")
        while True:
            node = await self._known_node()
            self._changed.clear()
            await self._follow_operator(node)
            try:
                for patch in (self._taint_patch, self._allocatable_patch, self._condition_patch, self._label_patch):
                    await self._write_patch(patch)
            except KubernetesError as error:
                pause = await retries.failed(error)
                await asyncio.sleep(error.retry_after or PACE / 2)
                await set_or_after(self._changed, pause - error.retry_after)
            else:
                await retries.succeeded()
                self._node_updated.set()
                await set_or_after(self._changed, EVERY)

    async def _follow_operator(self, node: KubeNode) -> None:
        """Holds maintenance while the GPU Operator works. It does so in observe mode too: we hold the driver open."""
        if self._in_operators_maintenance and not self._handle.verdict.maintenance:  # somebody has ended it
            self._operator.dismiss_work()
        work = self._operator.current_work(node.metadata.labels, time.monotonic())
        await self._handle.set_maintenance(GPU_OPERATOR, work if self._options.gpu_operator else None)
        maintenance = self._handle.verdict.maintenance
        self._in_operators_maintenance = bool(maintenance and maintenance.by == GPU_OPERATOR)

    async def _write_patch(self, make: Callable[[KubeNode], patches.Patch]) -> None:
        while not self._handle.settings.observing and (patch := make(await self._known_node())):
            try:
                self._take_node(await self._api.patch_node(patch))
                await self._write_limit.wait()
                return
            except KubernetesError as error:
                if error.status != CONFLICT:
                    raise
            await self._write_limit.wait()
            self._take_node(await self._api.node())

    def _taint_patch(self, node: KubeNode) -> patches.Patch:
        verdict, driverless = self._handle.verdict, self._handle.checks_without_driver()
        needed = self._operator.needs_node(node.metadata.labels, verdict, driverless, time.monotonic())
        soft = needed and self._options.gpu_operator
        key = patches.taint_for(verdict, self._options, self._handle.reboot_ahead())
        return patches.taint_patch(node, key, patches.SOFT if soft else patches.HARD, self._options)

    def _healthy_devices(self) -> dict[str, int]:
        """How many devices of each resource our plugin offers as healthy."""
        found = offers_by_resource(self._handle, self._options, False) if self._options.device_plugin else {}
        return {resource: sum(offer.healthy for offer in each.values()) for resource, each in found.items() if each}

    def _allocatable_patch(self, node: KubeNode) -> patches.Patch:
        faults = [fault for fault in self._handle.verdict.faults if fault.stops_work and fault.scope is Scope.DEVICE]
        recent = any(datetime.now(UTC) - fault.since < patches.KUBELET_REPORTS_WITHIN for fault in faults)
        return patches.allocatable_patch(node, self._healthy_devices()) if recent else {}

    def _condition_patch(self, node: KubeNode) -> patches.Patch:
        verdict = self._handle.verdict
        # A message's figures change with every round, which is no news to Kubernetes.
        faults = [(fault.check, fault.subject, fault.code, fault.stops_work) for fault in verdict.faults]
        cause = verdict.state, verdict.remedy, faults, verdict.waiting_for, verdict.maintenance
        if not self._health or self._health[0] != cause:
            self._health = cause, patches.health_of(verdict)
        return patches.condition_patch(node, self._health[1], datetime.now(UTC))

    def _label_patch(self, node: KubeNode) -> patches.Patch:
        if not self._options.labels or self._handle.settings.writes_nfd_file:
            return patches.label_patch(node, {})
        labels = self._handle.labels()
        return {} if labels is None else patches.label_patch(node, labels)

    async def _evict_pods(self) -> None:
        evictor, retries = PodEvictor(self._handle, self._api, self._options), Retries(self._handle, "evict pods")
        loop = asyncio.get_running_loop()
        seen: object = None
        due, repeats = 0.0, 0
        while await self._node_updated.wait():
            self._node_updated.clear()
            node, verdict, rebooting = await self._known_node(), self._handle.verdict, self._handle.reboot_ahead()
            faults = policy.evictions(verdict)
            cause = [(f.subject, f.code) for f in faults], faults and (rebooting, node.spec, node.status.allocatable)
            if self._handle.settings.observing or (cause == seen and (not faults or loop.time() < due)):
                continue
            try:
                busy = await evictor.evict(node, faults, rebooting, self._healthy_devices())
            except KubernetesError as error:
                await asyncio.sleep(await retries.failed(error))
                continue
            await retries.succeeded()
            repeats = repeats + 1 if cause == seen else 0
            pause = backoff(repeats, EVICT_EVERY, EVICT_AT_LEAST_EVERY / (4 if busy else 1))
            seen, due = cause, loop.time() + pause
