"""Marks the pods that a fault hits, and their peers, so that no Job counts their end."""

import asyncio
import random
import time
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from nodevet.agent.handle import AgentHandle
from nodevet.model import Fault
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes import hits, marks
from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.errors import READ_ONLY_PAUSE, KubernetesError, ReadOnlyNotice, Retries
from nodevet.schedulers.kubernetes.objects import Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.peers import PeerMarker
from nodevet.schedulers.kubernetes.plugin.holders import gpus_by_pod, may_hold

EVERY, AT_LEAST_EVERY = 2.0, 60.0  # seconds between looks at the pods during a fault: at first, and in the end
COMPARE_EVERY = 5.0  # seconds; it costs no request
EVICTION_WAITS = 30.0  # seconds, at most, for the marks
SEEN_WITHIN = timedelta(seconds=60)  # a pod that failed this near to the start of a fault is taken to have died of it


class PodMarker:
    """Follows the verdict by itself, so that a mark waits for no write to the Node and for no permit."""

    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._peers = PeerMarker(handle, api, options)
        self._looking = asyncio.Lock()
        self._seen: object = None  # what the last look at the pods was for
        self._repeats = 0  # looks for the same
        self._due = 0.0
        self._first_looks: dict[tuple[str, str, datetime], datetime] = {}  # at the pods, for each open fault

    async def run(self, read_only: ReadOnlyNotice) -> None:
        retries = Retries(self._handle, "mark pods")
        while True:
            changed, cause = self._handle.next_change(), self._cause()
            if cause != self._seen or time.monotonic() >= self._due:
                try:
                    await self._look()
                except KubernetesError as error:
                    pause = READ_ONLY_PAUSE if await read_only.covers(error) else await retries.failed(error)
                    self._seen, self._due = cause, time.monotonic() + pause  # only a new fault is tried sooner
                    await asyncio.sleep(error.retry_after)
                else:
                    await retries.succeeded()
            await set_or_after(changed, min(COMPARE_EVERY, self._due - time.monotonic()))

    async def before_eviction(self, leaving: list[Pod]) -> None:
        """Marks all that is not marked yet, if it can. `run` reports a failure, and tries again."""
        try:
            async with asyncio.timeout(EVICTION_WAITS):
                await self._look({pod.metadata.uid for pod in leaving})
        except (KubernetesError, TimeoutError):
            self._due = 0.0

    def _cause(self) -> object:
        about = [(each.subject, each.code, each.remedy, each.evicts) for each in hits.disruptions(self._handle)]
        return about, bool(about) and self._handle.reboot_ahead(), self._handle.settings.observing

    async def _look(self, leaving: Collection[str] = ()) -> None:
        async with self._looking:
            cause, faults, now = self._cause(), hits.disruptions(self._handle), datetime.now(UTC)
            busy = bool(faults) or self._peers.has_jobs
            # A node that is well reads only the server's cache, for peer marks whose writer has not ended them.
            pods = await self._api.pods(cached=not busy and cause == self._seen, finished=busy)
            hit = await self._find_hits([pod for pod in pods if pod.is_workload], faults, now)
            self._peers.track(pods, hit, leaving, now)
            errors, settled = [], True
            for pod in pods:
                try:
                    settled &= await self._mark(pod, hit.get(pod.metadata.uid), now)
                except KubernetesError as error:
                    if not error.status:
                        raise
                    errors.append(error)
            await self._peers.write()
            if errors:
                raise errors[0]
            self._repeats = self._repeats + 1 if cause == self._seen else 0
            pause = self._pause(pods, bool(faults), now) if settled else EVERY / 2
            self._seen, self._due = cause, time.monotonic() + pause

    def _pause(self, pods: list[Pod], faulty: bool, now: datetime) -> float:
        """The seconds until the next look."""
        often = self._options.mark_peers_for / 7  # sooner than a claim needs renewing; 5 minutes by default
        if faulty or self._peers.has_jobs:
            return min(backoff(self._repeats, EVERY, AT_LEAST_EVERY), often)
        ends = [max(claims.values()) for pod in pods if (claims := marks.live_claims(pod, now))]
        return min([often * random.uniform(1, 2), *((end - now).total_seconds() + 1 for end in ends)])

    async def _find_hits(self, pods: list[Pod], faults: list[Fault], now: datetime) -> dict[str, Fault]:
        """The fault that hits each pod, or that it has died of, by the pod's uid."""
        rebooting, found = self._handle.reboot_ahead(), {}
        keys = [(fault.subject, fault.code, fault.since) for fault in faults]
        pods = [pod for pod in pods if not hits.find_reason_to_spare(pod, faults, rebooting)]
        by_holder = faults and pods and not hits.find_whole(faults, rebooting)
        started = [pod for pod in pods if pod.is_running or pod.has_failed]
        held = await gpus_by_pod(self._handle, self._options, self._api, started) if by_holder else {}
        self._first_looks = {key: self._first_looks.get(key, now) for key in keys}
        for pod in pods:
            devices = held.get(pod.key, ())
            if pod.has_failed:
                fault = self._find_cause_of_death(pod, faults, devices, now)
            else:
                fault = None if pod.has_succeeded else hits.find_hit(faults, devices, rebooting)
            if fault:
                found[pod.metadata.uid] = fault
        return found

    def _find_cause_of_death(
        self, pod: Pod, faults: list[Fault], devices: Collection[str], now: datetime
    ) -> Fault | None:
        """A fault that the pod may have died of before we looked. The kubelet may have forgotten its GPUs by now."""
        if ended := pod.ended_by(now):
            for fault in faults:
                latest = min(fault.since + SEEN_WITHIN, self._first_looks[fault.subject, fault.code, fault.since])
                reaches = hits.find_whole([fault], False) or may_hold(devices, fault.subject)
                if reaches and fault.since - SEEN_WITHIN <= ended <= latest:
                    return fault
        return None

    async def _mark(self, pod: Pod, fault: Fault | None, now: datetime) -> bool:
        """Returns False if the pod has changed since it was read, and needs another look."""
        if fault:
            counted = pod.has_failed and not pod.metadata.finalizers  # a Job holds one until it has counted the pod
            if not marks.has_own_mark(pod) and not counted:
                await self._api.set_condition(pod, marks.own_mark(fault, now))
            return True
        ending = pod.has_failed or pod.has_succeeded or pod.metadata.deletionTimestamp  # its Job's count needs the mark
        if ending or marks.live_claims(pod, now) or not pod.status.condition(marks.POD_CONDITION):
            return True
        if marks.has_peer_mark(pod) or self._handle.settings.observing:
            return await self._api.set_condition(pod, marks.UNMARK, if_unchanged=True)
        if marks.has_own_mark(pod):
            return await self._api.set_condition(pod, marks.own_mark(None, now), if_unchanged=True)
        return True
