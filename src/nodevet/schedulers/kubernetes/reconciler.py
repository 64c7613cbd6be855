"""Keeps the Node true to the verdict. It watches its own Node, so while nothing changes it asks and writes nothing."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.planned import follow_planned_work
from nodevet.model import Mode, Outcome, Remedy, Scope, Subject
from nodevet.policy import repairs
from nodevet.policy.record import Attempt
from nodevet.runtime.backoff import backoff
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes import gpu_operator, marks
from nodevet.schedulers.kubernetes.cluster import CONFLICT, ApiServerError, Cluster
from nodevet.schedulers.kubernetes.events import Recorder
from nodevet.schedulers.kubernetes.eviction import PodEvictor
from nodevet.schedulers.kubernetes.objects import KubeNode
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.holders import Unanswered, holders
from nodevet.schedulers.kubernetes.plugin.offers import offers
from nodevet.schedulers.kubernetes.retries import Retries

GPU_OPERATOR = "gpu-operator"
EVERY = 5.0  # seconds between looks that cost no request: a label can change while the verdict doesn't
EVICT_EVERY, EVICT_AT_LEAST_EVERY = 2.0, 60.0
PACE = 1.0  # seconds between writes after a burst: another controller may be undoing them
BURST = 30


class KubernetesReconciler:
    rebooter = None

    def __init__(self, agent: Agent, options: KubernetesOptions) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._options = options
        self._cluster = Cluster(agent.settings.agent.node, options)
        self._recorder = Recorder(agent, self._cluster, self._known_node)
        self._node: KubeNode | None = None
        self._known, self._stirred, self._mended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._worded: tuple[object, marks.NodeHealth] | None = None
        self._write_limit = TokenBucket(BURST, PACE)
        self._operator, self._following = gpu_operator.Operator(), False

    async def reconcile(self) -> None:
        duties = [self._watch(), self._listen(), self._keep(), self._recorder.attend()]
        if self._options.evict:
            duties.append(self._evict())
        if self._options.device_plugin:
            from nodevet.schedulers.kubernetes.plugin.server import serve

            duties.append(serve(self._agent, self._options))
        async with contextlib.aclosing(self._cluster), asyncio.TaskGroup() as group:
            for duty in duties:
                group.create_task(duty)

    async def obstacle(self, attempt: Attempt) -> str:
        if self._observing:
            return "nothing is repaired in observe mode"
        try:
            node = await self._cluster.node()
            if node.spec.unschedulable:
                return "somebody has cordoned the node"
            alone = attempt.remedy is Remedy.RESET_GPU
            if not (node.effect_of(self._options.taint) or (alone and self._options.device_plugin)):
                return "the node is not tainted yet"
            if alone:
                held = await holders(self._agent, self._options)
                doubtful = {key for key, gpus in held.items() if not all(map(Subject.is_gpu, gpus))}
                users = ["/".join(key) for key, gpus in held.items() if attempt.subject in gpus or key in doubtful]
            else:
                users = [str(pod) for pod in await self._cluster.pods() if pod.is_workload]
        except (ApiServerError, Unanswered) as trouble:
            return str(trouble)
        more = f" and {len(users) - 3} more" if len(users) > 3 else ""
        return (
            f"pods still use {attempt.subject if alone else 'the node'}: {', '.join(users[:3])}{more}" if users else ""
        )

    @property
    def _observing(self) -> bool:
        return self._agent.settings.agent.mode is Mode.OBSERVE

    @property
    def _rebooting(self) -> bool:
        """Also true of one GPU's fault, once resets have failed."""
        options, ledger = self._agent.settings.repair, self._ledger
        if not options or not options.reboot_command:
            return False
        return repairs.reboot_ahead(ledger.record, ledger.verdict, ledger.now(), options.allowed)

    async def _known_node(self) -> KubeNode:
        await self._known.wait()
        assert self._node
        return self._node

    def _see(self, node: KubeNode) -> None:
        """The watch and the answers to our own writes can overtake each other."""
        if self._node and node.older_than(self._node):
            return
        self._node = node
        self._known.set()
        self._stirred.set()

    async def _watch(self) -> None:
        retries = Retries(self._ledger, "watch the Node")
        while True:
            try:
                self._node = await self._cluster.node()  # whatever its version: etcd may have been restored
                self._see(self._node)
                async for node in self._cluster.watch():
                    await retries.succeeded()
                    self._see(node)
                await asyncio.sleep(PACE)
            except ApiServerError as trouble:
                await asyncio.sleep(await retries.failed(trouble))

    async def _listen(self) -> None:
        async for _ in self._ledger.verdicts():
            self._stirred.set()

    async def _keep(self) -> None:
        retries = Retries(self._ledger, "update the Node")
        while True:
            node = await self._known_node()
            self._stirred.clear()
            await self._follow_operator(node)
            try:
                for patch in (self._taints, self._allocatable, self._condition, self._labels):
                    await self._write(patch)
            except ApiServerError as trouble:
                pause = await retries.failed(trouble)
                await asyncio.sleep(trouble.retry_after or PACE / 2)
                await set_or_after(self._stirred, pause - trouble.retry_after)
            else:
                await retries.succeeded()
                self._mended.set()
                await set_or_after(self._stirred, EVERY)

    async def _follow_operator(self, node: KubeNode) -> None:
        """When observing too, since we hold the driver open."""
        if self._following and not self._ledger.verdict.maintenance:  # somebody has ended it
            self._operator.dismiss()
        work = self._operator.work(node.metadata.labels, time.monotonic()) if self._options.gpu_operator else ""
        await follow_planned_work(self._agent, GPU_OPERATOR, work)
        self._following = bool((planned := self._ledger.verdict.maintenance) and planned.by == GPU_OPERATOR)

    async def _write(self, make: Callable[[KubeNode], marks.Patch]) -> None:
        while not self._observing and (patch := make(await self._known_node())):
            try:
                self._see(await self._cluster.patch_node(patch))
                await self._write_limit.wait()
                return
            except ApiServerError as trouble:
                if trouble.status != CONFLICT:
                    raise
            await self._write_limit.wait()
            self._see(await self._cluster.node())

    def _taints(self, node: KubeNode) -> marks.Patch:
        verdict, runners = self._ledger.verdict, self._agent.pool.runners
        ailing = [check.name for check in verdict.checks if check.outcome not in (Outcome.SKIP, Outcome.PASS)]
        driverless = [name for name in ailing if name in runners and runners[name].check.driver_missing()]
        needed = self._operator.needs_the_node(node.metadata.labels, verdict, driverless, time.monotonic())
        soft = needed and self._options.gpu_operator
        key = marks.taint_for(verdict, self._options, self._rebooting)
        return marks.taint_patch(node, key, marks.SOFT if soft else marks.HARD, self._options)

    def _usable(self) -> dict[str, int]:
        """By resource, how many devices our plugin offers as healthy."""
        found = offers(self._agent, self._options, False) if self._options.device_plugin else {}
        return {resource: sum(offer.healthy for offer in each.values()) for resource, each in found.items() if each}

    def _allocatable(self, node: KubeNode) -> marks.Patch:
        faults = [fault for fault in self._ledger.verdict.faults if fault.stops_work and fault.scope is Scope.DEVICE]
        recent = any(datetime.now(UTC) - fault.since < marks.KUBELET_TELLS_WITHIN for fault in faults)
        return marks.allocatable_patch(node, self._usable()) if recent else {}

    def _condition(self, node: KubeNode) -> marks.Patch:
        verdict = self._ledger.verdict
        # A message's figures change with every round, which is no news to Kubernetes.
        faults = [(fault.check, fault.subject, fault.code, fault.stops_work) for fault in verdict.faults]
        gist = verdict.state, verdict.remedy, faults, verdict.waiting_for, verdict.maintenance
        if not self._worded or self._worded[0] != gist:
            self._worded = gist, marks.health(verdict)
        return marks.condition_patch(node, self._worded[1], datetime.now(UTC))

    def _labels(self, node: KubeNode) -> marks.Patch:
        if not self._options.labels or self._agent.settings.agent.nfd_file:
            return marks.label_patch(node, {})
        labels = self._agent.labels()
        return marks.label_patch(node, labels) if labels or not self._ledger.record.pending else {}

    async def _evict(self) -> None:
        evictor, retries = PodEvictor(self._agent, self._cluster, self._options), Retries(self._ledger, "evict pods")
        loop = asyncio.get_running_loop()
        seen: object = None
        due, repeats = 0.0, 0
        while await self._mended.wait():
            self._mended.clear()
            node, verdict, rebooting = await self._known_node(), self._ledger.verdict, self._rebooting
            faults = [] if verdict.maintenance else policy.disruptions(verdict)
            gist = [(f.subject, f.code) for f in faults], faults and (rebooting, node.spec, node.status.allocatable)
            if self._observing or (gist == seen and (not faults or loop.time() < due)):
                continue
            try:
                busy = await evictor.look(node, faults, rebooting, self._usable())
            except ApiServerError as trouble:
                await asyncio.sleep(await retries.failed(trouble))
                continue
            await retries.succeeded()
            repeats = repeats + 1 if gist == seen else 0
            pause = backoff(repeats, EVICT_EVERY, EVICT_AT_LEAST_EVERY / (4 if busy else 1))
            seen, due = gist, loop.time() + pause
