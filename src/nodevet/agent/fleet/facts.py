"""What the node is made of, for the hub to compare with its peers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from nodevet.agent.core import Agent
from nodevet.agent.fleet.config_digests import digest_tables
from nodevet.host import Host
from nodevet.host.facts import describe_levels, read_facts
from nodevet.host.subject_locks import SubjectLocks
from nodevet.model import Subject
from nodevet.model.facts import GPU_WIDTH
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.waiting import set_or_after

READ_EVERY, RETRY_AFTER = 900.0, 60.0  # seconds
BURST, THEN_EVERY = 20, 30.0  # reads, and the seconds between later ones, while a fault flaps
log = logging.getLogger(__name__)


class NodeFacts:
    """Reads the facts after the start, a reload, or a change of the devices or the faults, and otherwise seldom."""

    def __init__(self, agent: Agent) -> None:
        self.latest: dict[str, str] = {}  # replaced, and never changed in place
        self._agent = agent
        self._locks = SubjectLocks()  # kept from read to read, so that stuck children can't pile up

    @contextlib.asynccontextmanager
    async def kept_current(self) -> AsyncIterator[None]:
        following = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            following.cancel()
            await asyncio.wait([following])

    async def _follow(self) -> None:
        loop, limit = asyncio.get_running_loop(), TokenBucket(BURST, THEN_EVERY)
        while True:
            await limit.wait()
            settings, hardware = self._agent.settings, self._hardware()
            try:
                pause = await self._read()
            except Exception:  # a plug-in's options may raise anything, and facts are not worth the link
                log.exception("cannot read the node's facts")
                pause = READ_EVERY
            due = loop.time() + pause
            while settings is self._agent.settings and hardware == self._hardware() and loop.time() < due:
                await set_or_after(self._agent.ledger.next_change(), due - loop.time())

    def _hardware(self) -> object:
        """Changes when the checks have seen a device come, go, fail or recover."""
        verdict = self._agent.ledger.verdict
        faults = {(fault.subject, fault.code) for fault in verdict.faults}
        return verdict.gpus, faults, bool(verdict.maintenance), self._agent.labels(), self._gpu_facts()

    async def _read(self) -> float:
        """Renews `latest`, and returns the seconds until that is due again."""
        settings = self._agent.settings
        # With a child of its own, which ends afterwards: a read that hangs here must not count against a check.
        host = Host(settings.agent.root, locks=self._locks)
        try:
            read = await read_facts(host)
        finally:
            host.close()
        self.latest = self._gpu_facts() | read.facts | digest_tables(settings)
        return RETRY_AFTER if read.timed_out else READ_EVERY

    def _gpu_facts(self) -> dict[str, str]:
        """What the check `gpu` last read from NVML, and the verdict lacks."""
        gpus = max((runner.check.gpu_readings() for runner in self._agent.pool.runners.values()), key=len, default=())
        named = {Subject.gpu(gpu.address or str(gpu.index)): gpu for gpu in gpus}
        links = describe_levels("NVLinks of each GPU", {name: gpu.links for name, gpu in named.items()}, "{}")
        return links | describe_levels(GPU_WIDTH, {name: gpu.width or None for name, gpu in named.items()}, "x{}")
