"""Keeps the Node true to the verdict. It watches its own Node, so while nothing changes it asks and writes nothing."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from datetime import UTC, datetime
from functools import partial

from nodevet.agent.handle import AgentHandle, RepairAttempt
from nodevet.model import Decision, Granted, JobCount, Refused, Remedy, Scope, State
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes import gpu_clients, patches
from nodevet.schedulers.kubernetes.api_server import CONFLICT, ApiServer
from nodevet.schedulers.kubernetes.device_taints import DeviceTainter
from nodevet.schedulers.kubernetes.errors import READ_ONLY_PAUSE, KubernetesError, ReadOnlyNotice, Retries
from nodevet.schedulers.kubernetes.events import EventRecorder
from nodevet.schedulers.kubernetes.eviction import PodEvictor, WithheldGpus
from nodevet.schedulers.kubernetes.gpu_operator import GpuOperator
from nodevet.schedulers.kubernetes.job_count import PodCounter
from nodevet.schedulers.kubernetes.marking import PodMarker
from nodevet.schedulers.kubernetes.objects import CONDITION, KubeNode
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod, may_hold
from nodevet.schedulers.kubernetes.plugin.offers import offers_by_resource
from nodevet.schedulers.kubernetes.preview import Preview, preview_of
from nodevet.schedulers.kubernetes.replacement import ReplacementRequester

GPU_OPERATOR = "gpu-operator"
EVERY = 5.0  # seconds between comparisons, which cost no request: a label can change while the verdict doesn't
PACE = 1.0  # seconds between writes after a burst: another controller may be undoing them
BURST = 30


class KubernetesReconciler:
    def __init__(self, handle: AgentHandle, options: KubernetesOptions) -> None:
        self._handle = handle
        self._options = options
        self._api = ApiServer(handle.settings.node, options)
        self._read_only = ReadOnlyNotice(handle)
        self._recorder = EventRecorder(handle, self._api, self._known_node, self._read_only)
        self._pod_counter = PodCounter(self._api, options)
        self._node: KubeNode | None = None
        self._node_known = asyncio.Event()
        self._changed = asyncio.Event()  # the Node, the verdict or the device taints
        self._followers: list[asyncio.Event] = []  # each is set when the Node has been brought up to date
        self._said: tuple[object, tuple[patches.NodeHealth, Preview]] | None = None  # a cause, and its first words
        self._write_limit = TokenBucket(BURST, PACE)
        self._tainter = DeviceTainter(handle, self._api, self._known_node, self._changed)
        self._operator = GpuOperator()
        self._in_operators_maintenance = False

    async def reconcile(self) -> None:
        loops = [self._watch_node(), self._watch_agent(), self._update_node(), self._recorder.run()]
        loops.append(self._tainter.run())
        if self._options.replace_condition:
            loops.append(self._ask_for_replacement())
        if self._options.marks_pods:
            marker = PodMarker(self._handle, self._api, self._options)
            loops.append(self._mark_pods(marker))
            if self._options.evict:
                loops.append(self._evict_pods(marker))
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
            has_rule = self._options.dra_only and attempt.subject in self._tainter.tainted
            if not (node.effect_of(self._options.taint) or (one_gpu and (self._options.device_plugin or has_rule))):
                return Refused("the node is not tainted yet")
            if one_gpu:
                users = await self._pods_with([attempt.subject])
            else:
                users = [str(pod) for pod in await self._api.pods() if pod.is_waited_for]
        except KubernetesError as error:
            return Refused(str(error))
        if not users:
            return Granted()
        more = f" and {len(users) - 3} more" if len(users) > 3 else ""
        return Refused(f"pods still use {attempt.subject if one_gpu else 'the node'}: {', '.join(users[:3])}{more}")

    async def count_jobs(self, *, changed: bool) -> JobCount:
        return await self._pod_counter.count(changed)

    @property
    def withholds_gpus(self) -> bool:
        return self._options.device_plugin or self._options.dra_only

    async def count_jobs_on(self, subjects: Collection[str]) -> JobCount:
        counted = f"pods with {', '.join(subjects)}"
        try:
            node = await self._api.node()
            tainted = any(
                node.effect_of(key) == patches.HARD for key in (self._options.taint, self._options.pending_taint)
            )
            kept_out = tainted or self._options.device_plugin or self._tainter.tainted.issuperset(subjects)
            return JobCount.of(len(await self._pods_with(subjects)), counted, kept_out=kept_out)
        except KubernetesError as error:
            return JobCount.unknown(counted, str(error))

    async def _pods_with(self, subjects: Collection[str]) -> list[str]:
        """The pods that may have any of these GPUs, without the node's own clients, which a reset pauses."""
        pods = await self._api.pods()
        held = await gpus_by_pod(self._handle, self._options, self._api, pods)
        clients = {pod.key for pod in pods if gpu_clients.is_client(pod)}
        users = (key for key in held if key not in clients and any(may_hold(held[key], each) for each in subjects))
        return ["/".join(key) for key in users]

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

    async def _watch_agent(self) -> None:
        while True:  # not the verdict alone: a reload can change the mode of a healthy node
            await self._handle.next_change().wait()
            self._changed.set()

    async def _update_node(self) -> None:
        retries, refused_until = Retries(self._handle, "update the Node"), 0.0
        while True:
            node = await self._known_node()
            self._changed.clear()
            await self._follow_operator(node)
            if self._handle.settings.observing and time.monotonic() < refused_until:
                await set_or_after(self._changed, EVERY)
                continue
            try:
                await self._write_patches()
            except KubernetesError as error:
                if await self._read_only.covers(error):
                    refused_until = time.monotonic() + READ_ONLY_PAUSE
                    continue
                pause = await retries.failed(error)
                await asyncio.sleep(error.retry_after or PACE / 2)
                await set_or_after(self._changed, pause - error.retry_after)
            else:
                await retries.succeeded()
                for follower in self._followers:
                    follower.set()
                await set_or_after(self._changed, EVERY)

    async def _follow_operator(self, node: KubeNode) -> None:
        """Holds maintenance while the GPU Operator works. It does so in observe mode too: we hold the driver open."""
        if self._in_operators_maintenance and not self._handle.verdict.maintenance:  # somebody has ended it
            self._operator.dismiss_work()
        work = self._operator.current_work(node.metadata.labels, time.monotonic())
        await self._handle.set_maintenance(GPU_OPERATOR, work if self._options.gpu_operator else None)
        maintenance = self._handle.verdict.maintenance
        self._in_operators_maintenance = bool(maintenance and maintenance.by == GPU_OPERATOR)

    async def _write_patches(self) -> None:
        """Makes each write that the Node needs, the most urgent first."""
        observing = self._handle.settings.observing
        steps: list[Callable[[KubeNode], patches.Patch]]
        if observing:  # the labels stay as they are: they keep no work out, and pods may select on them
            steps = [partial(patches.lift_taints_patch, options=self._options), patches.lift_conditions_patch]
        else:
            if self._options.gpu_operator and self._handle.checks_without_driver():
                await self._operator.look_in_cluster(self._api, time.monotonic())
            steps = [self._taint_patch, self._allocatable_patch, self._condition_patch]
            steps += [self._old_conditions_patch, self._label_patch]
        for make in (*steps, self._preview_patch):
            await self._write_patch(make, observing)

    async def _write_patch(self, make: Callable[[KubeNode], patches.Patch], observing: bool) -> None:
        while self._handle.settings.observing == observing and (patch := make(await self._known_node())):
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
        key = patches.taint_for(verdict, self._options, self._handle.reboot_ahead(), self._tainter.tainted)
        return patches.taint_patch(node, key, patches.SOFT if soft else patches.HARD, self._options)

    def _healthy_devices(self) -> dict[str, int]:
        """How many devices of each resource our plugin offers as healthy."""
        found = offers_by_resource(self._handle, self._options, False) if self._options.device_plugin else {}
        return {resource: sum(offer.healthy for offer in each.values()) for resource, each in found.items() if each}

    def _allocatable_patch(self, node: KubeNode) -> patches.Patch:
        faults = [fault for fault in self._handle.verdict.faults if fault.stops_work and fault.scope is Scope.DEVICE]
        recent = any(datetime.now(UTC) - fault.since < patches.KUBELET_REPORTS_WITHIN for fault in faults)
        hold = self._handle.verdict.closing_hold
        return patches.allocatable_patch(node, self._healthy_devices()) if recent or (hold and hold.subjects) else {}

    def _words(self) -> tuple[patches.NodeHealth, Preview]:
        """What to say of the verdict. A message's figures change with every round, which is no news to Kubernetes."""
        verdict = self._handle.verdict
        faults = [
            (f.check, f.subject, f.code, f.severity, f.observed, f.stops_work, f.silenced, f.evicts)
            for f in verdict.faults
        ]
        repairs, states = self._handle.settings.repairs, (verdict.state, verdict.would_be)
        hold = verdict.closing_hold if verdict.state is State.PENDING else None
        waits = verdict.starting and verdict.waiting_for, verdict.maintenance, hold and (hold.kind, hold.subjects)
        cause = states, verdict.remedy, faults, waits, repairs
        if not self._said or self._said[0] != cause:
            self._said = cause, (patches.health_of(verdict), preview_of(verdict, self._options, repairs))
        return self._said[1]

    def _condition_patch(self, node: KubeNode) -> patches.Patch:
        return patches.condition_patch(node, self._words()[0], datetime.now(UTC))

    def _old_conditions_patch(self, node: KubeNode) -> patches.Patch:
        return patches.lift_conditions_patch(node, keep=[CONDITION, self._options.replace_condition])

    def _preview_patch(self, node: KubeNode) -> patches.Patch:
        return patches.preview_patch(node, *self._words()[1])

    def _label_patch(self, node: KubeNode) -> patches.Patch:
        if not self._options.labels or self._handle.settings.writes_nfd_file:
            return patches.label_patch(node, {})
        labels = self._handle.labels()
        return {} if labels is None else patches.label_patch(node, labels)

    async def _mark_pods(self, marker: PodMarker) -> None:
        await self._known_node()  # the watch reports a server that can't be reached
        await marker.run(self._read_only)

    async def _evict_pods(self, marker: PodMarker) -> None:
        evictor = PodEvictor(self._handle, self._api, self._options, marker)

        async def update(node: KubeNode) -> None:
            await evictor.update(node, WithheldGpus(self._healthy_devices(), self._tainter.tainted))

        await self._follow_updates("evict pods", update)

    async def _ask_for_replacement(self) -> None:
        requester = ReplacementRequester(self._handle, self._api, self._options)
        await self._follow_updates(f"update the condition {self._options.replace_condition}", requester.update)

    async def _follow_updates(self, action: str, step: Callable[[KubeNode], Awaitable[None]]) -> None:
        """Runs a step after each update of the Node. It may wait for the hub, which the next taint must not."""
        retries, updated, refused_until = Retries(self._handle, action), asyncio.Event(), 0.0
        self._followers.append(updated)
        try:
            while await updated.wait():
                updated.clear()
                if self._handle.settings.observing and time.monotonic() < refused_until:
                    continue
                try:
                    await step(await self._known_node())
                except KubernetesError as error:
                    if await self._read_only.covers(error):
                        refused_until = time.monotonic() + READ_ONLY_PAUSE
                    else:
                        await asyncio.sleep(await retries.failed(error))
                else:
                    await retries.succeeded()
        finally:
            self._followers.remove(updated)
