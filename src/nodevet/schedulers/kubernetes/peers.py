"""Marks the other pods of each job that a fault has hit here, on whichever node they run, and ends those marks."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta

import msgspec

from nodevet.agent.handle import AgentHandle
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.schedulers.kubernetes import marks
from nodevet.schedulers.kubernetes.api_server import TOO_MANY, UNFINISHED, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.pod_groups import PodGroup, find_group

AT_ONCE, BURST, PER_SECOND = 16, 500, 200  # writes
MAX_CLAIMS = 4  # on one pod, so that a rack that fails doesn't write each pod once for each of its nodes
TRIES = 3  # of a write that the server throttles
NOTE = "hit_jobs"


class HitJob(msgspec.Struct):
    """A job that has, or had, a pod here that a fault hit. It is stored, so that a restart leaves no mark behind."""

    group: PodGroup
    created_by: datetime  # a pod that is newer than this is a replacement, and gets no mark
    running: set[str] = set()  # the uids of the hit pods that still run here
    lost_at: datetime | None = None  # when the last hit pod ended


class PeerMarker:
    """Keeps this node's claim on a job's pods while a hit pod runs, and for `mark_peers_for` after one has ended."""

    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._span = timedelta(seconds=options.mark_peers_for)
        self._write_limit = TokenBucket(BURST, 1 / PER_SECOND)
        self._jobs: dict[PodGroup, HitJob] = {}
        with contextlib.suppress(msgspec.ValidationError):  # the peers' own agents then end the marks
            self._jobs = {job.group: job for job in msgspec.convert(handle.notes.get(NOTE, []), list[HitJob])}

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def track(self, pods: list[Pod], hit: Collection[str], leaving: Collection[str], now: datetime) -> None:
        """Takes in all pods of this node, the uids of those that a fault hits, and of those about to be evicted."""
        here = {pod.metadata.uid: pod for pod in pods}
        for job in self._jobs.values():
            for uid in job.running:
                if not (pod := here.get(uid)) or pod.has_failed or pod.metadata.deletionTimestamp:
                    job.lost_at = now
        known = {uid for job in self._jobs.values() for uid in job.running}
        for job in self._jobs.values():
            job.running = set()
        for uid in hit if self._options.mark_peers else ():
            pod = here[uid]
            ended = pod.ended_by(now)
            if not (group := find_group(pod)) or (ended and ended + self._span <= now):
                continue
            job = self._jobs.setdefault(group, HitJob(group, ended or now))
            if ended:
                job.lost_at = max(job.lost_at or ended, ended)
            else:
                job.running.add(uid)
            if uid in leaving or (uid not in known and not ended):
                job.created_by = max(now, pod.metadata.creationTimestamp or now)
        if self._handle.settings.observing or not self._options.mark_peers:
            self._jobs = {group: HitJob(group, now) for group in self._jobs}  # with no pod, so its marks are lifted

    async def write(self) -> None:
        """Brings the marks of every tracked job in line. A job that fails holds up no other."""
        errors = []
        for job in list(self._jobs.values()):
            try:
                await self._write_job(job)
            except KubernetesError as error:
                errors.append(error)
        await self._save()
        if errors:
            raise errors[0]

    async def _save(self) -> None:
        stored = msgspec.to_builtins(list(self._jobs.values()), order="deterministic")
        if stored != self._handle.notes.get(NOTE, []):
            self._handle.notes[NOTE] = stored
            await self._handle.save_notes()

    async def _write_job(self, job: HitJob) -> None:
        now, group = datetime.now(UTC), job.group
        until = now + self._span if job.running else job.lost_at + self._span if job.lost_at else now
        path, changes, newly_marked = f"namespaces/{group.namespace}/pods", [], 0
        async for pod in self._api.objects(path, Pod, labelSelector=group.selector, fieldSelector=UNFINISHED):
            if until <= now:
                # A pod that is ending needs its mark for its Job's count.
                if self._api.name in marks.claims_on(pod) and not pod.metadata.deletionTimestamp:
                    changes.append((pod, marks.peer_mark(marks.live_claims(pod, now, without=self._api.name), now)))
            elif self._lacks_claim(job, pod, until, now):
                # A quarter more than is needed, so that not every look has to renew it.
                ours = {self._api.name: until + self._span / 4}
                changes.append((pod, marks.peer_mark(marks.live_claims(pod, now) | ours, now)))
                newly_marked += self._api.name not in marks.claims_on(pod)
        all_written = await self._write_all(changes, lifting=until <= now)
        if until <= now and all_written:
            del self._jobs[group]
        if newly_marked:
            pods = "1 other pod" if newly_marked == 1 else f"{newly_marked} other pods"
            message = f"marked {pods} of a job in {group.namespace} ({group.selector or group.owner})"
            await self._handle.record_event("kubernetes-marked-peers", message)

    def _lacks_claim(self, job: HitJob, pod: Pod, until: datetime, now: datetime) -> bool:
        is_peer = job.group.includes(pod) and (pod.metadata.creationTimestamp or now) <= job.created_by
        if not is_peer or marks.has_own_mark(pod) or pod.metadata.uid in job.running:
            return False
        claims = marks.live_claims(pod, now)
        if self._api.name in claims:
            return claims[self._api.name] < until.replace(microsecond=0)
        return len(claims) < MAX_CLAIMS

    async def _write_all(self, changes: list[tuple[Pod, marks.Mark]], *, lifting: bool) -> bool:
        """Returns whether every write took. Only lifting is conditional: it must not undo another node's new claim."""
        errors: list[KubernetesError] = []
        taken = []

        async def work_through(queue: Iterator[tuple[Pod, marks.Mark]]) -> None:
            for pod, mark in queue:
                try:
                    taken.append(await self._write_one(pod, mark, lifting))
                except KubernetesError as error:
                    errors.append(error)
                if len(errors) >= AT_ONCE:  # it is not just one pod that the server refuses
                    return

        queue = iter(changes)
        await asyncio.gather(*(work_through(queue) for _ in range(AT_ONCE)))
        if errors:
            raise errors[0]
        return all(taken)

    async def _write_one(self, pod: Pod, mark: marks.Mark, if_unchanged: bool) -> bool:
        tries = 0
        while True:
            await self._write_limit.wait()
            try:
                return await self._api.set_condition(pod, mark, if_unchanged=if_unchanged)
            except KubernetesError as error:
                tries += 1
                if error.status != TOO_MANY or tries == TRIES:
                    raise
                await asyncio.sleep(error.retry_after or 1)
