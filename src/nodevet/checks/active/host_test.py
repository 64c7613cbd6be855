"""The base of the tests that load the host with our own programs."""

from typing import Protocol

from nodevet.checks.active.base import ActiveTest
from nodevet.checks.base import Findings, skipped
from nodevet.host import Host
from nodevet.model import Finding


class LoadPlan(Protocol):
    """What a test would do on this host."""

    @property
    def seconds(self) -> float: ...

    async def run(self, host: Host) -> list[Finding]: ...


class HostTest(ActiveTest):
    """A test whose time and whose work both follow from one plan."""

    async def plan(self, host: Host) -> LoadPlan:
        raise NotImplementedError

    async def planned_seconds(self, host: Host) -> float:
        from nodevet.host.load_runner import is_this_machine

        return (await self.plan(host)).seconds if is_this_machine(host) else 0.0

    async def run(self, host: Host) -> Findings:
        from nodevet.host.load_runner import is_this_machine

        if not is_this_machine(host):
            return skipped(f"{host.root} is not the root of the running system, so its hardware can't be loaded")
        return await (await self.plan(host)).run(host)
