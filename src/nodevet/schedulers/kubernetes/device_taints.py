"""Publishes each faulty or held GPU as a device taint of Dynamic Resource Allocation, where the cluster has them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from nodevet.agent.handle import AgentHandle
from nodevet.model import Subject
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes import dra
from nodevet.schedulers.kubernetes.api_server import CONFLICT, FORBIDDEN, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError, Retries
from nodevet.schedulers.kubernetes.gpu_names import find_published_gpu
from nodevet.schedulers.kubernetes.objects import KubeNode
from nodevet.schedulers.kubernetes.patches import as_reason

EVERY = 30.0  # seconds, while a GPU is faulty: a driver may publish its devices late, or under new names


class DeviceTainter:
    def __init__(
        self, handle: AgentHandle, api: ApiServer, node: Callable[[], Awaitable[KubeNode]], updated: asyncio.Event
    ) -> None:
        self.tainted: set[str] = set()  # the subjects of the GPUs that our rules hold back
        self._updated = updated
        self._handle = handle
        self._api = api
        self._node = node
        self._wrote = False  # whether a rule of ours is known to be there

    async def run(self) -> None:
        retries, loop = Retries(self._handle, "update the device taints"), asyncio.get_running_loop()
        done: Mapping[str, str] | None = None  # so the first round looks for rules that an earlier agent left
        due: float | None = None
        while True:
            node = await self._node()
            changed, faulty = self._handle.next_change(), self._faulty_gpus()
            if faulty == done and (due is None or loop.time() < due):
                await set_or_after(changed, due and due - loop.time())
                continue
            self.tainted &= faulty.keys()
            try:
                path = await self._api.find_resource(dra.GROUP, dra.RULES)
                self.tainted = await self._update_rules(path, node, faulty) if path else set()
                self._updated.set()
            except KubernetesError as error:
                if error.status != FORBIDDEN or faulty or self._wrote:  # else the right is not needed yet
                    await asyncio.sleep(await retries.failed(error))
                    continue
            else:
                await retries.succeeded()
            done, due = faulty, loop.time() + EVERY if faulty and path else None

    def _faulty_gpus(self) -> dict[str, str]:
        """The reason for each GPU that must get no work. In observe mode there is none."""
        faults = [fault for fault in self._handle.verdict.faults if fault.stops_work and Subject.is_gpu(fault.subject)]
        hold = self._handle.verdict.closing_hold
        held = dict.fromkeys(filter(Subject.is_gpu, hold.subjects), as_reason(f"held-for-{hold.kind}")) if hold else {}
        return held | {fault.subject: as_reason(fault.code) for fault in reversed(faults)}

    async def _update_rules(self, path: str, node: KubeNode, faulty: Mapping[str, str]) -> set[str]:
        """Makes the rules match the faulty GPUs, and returns those of them that have a rule."""
        rules = {rule.metadata.name: rule for rule in await dra.our_rules(self._api, path)}
        self._wrote = bool(rules)
        published = await dra.published_devices(self._api) if faulty else {}
        # A device that is out of the list while its driver restarts must not come back untainted.
        subjects = {rule.device: rule.subject for rule in rules.values()}
        inventory = self._handle.gpus()
        for device, attributes in published.items():
            subjects[device] = find_published_gpu(device, attributes, inventory.gpus if inventory else ()) or ""
        for device, subject in subjects.items():
            if subject in faulty and not rules.pop(
                dra.rule_name(self._api.name, device, subject, faulty[subject]), None
            ):
                self._wrote = True
                try:
                    await self._api.create(path, dra.new_rule(node, device, subject, faulty[subject]))
                except KubernetesError as error:
                    if error.status != CONFLICT:
                        raise
        for name in rules:  # last, so that a device whose reason changes is never free
            await self._api.delete(f"{path}/{name}")
        return faulty.keys() & subjects.values()
