"""From the GPUs and the verdict to the devices of each resource."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.checks.gpu.check import GpuCheck
from nodevet.checks.gpu.inventory import InventoryGpu, Part
from nodevet.checks.gpu.options import MigStrategy
from nodevet.model import Mode
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions


class DeviceOffer(Struct, frozen=True):
    """One device, as the kubelet counts them: a GPU, a MIG device, or a replica of either."""

    gpu: InventoryGpu
    part: Part | None
    healthy: bool

    @property
    def uuid(self) -> str:
        return (self.part or self.gpu).uuid


Offers = dict[str, DeviceOffer]  # by the device's id


def gpu_check(agent: Agent) -> GpuCheck | None:
    checks = [runner.check for runner in agent.pool.runners.values() if isinstance(runner.check, GpuCheck)]
    return min(checks, key=lambda check: check.deep, default=None)


def mig_resource(options: PluginOptions, profile: str) -> str:
    return f"{options.resource.partition('/')[0]}/mig-{profile}"


def offers(agent: Agent, options: PluginOptions, driver_missing: bool) -> dict[str, Offers]:
    """By resource."""
    found: dict[str, Offers] = {options.resource: {}}
    if not (check := gpu_check(agent)):
        return found
    units, ledger = check.inventory(), agent.ledger
    suffixes = [f"::{n}" for n in range(options.replicas)] if options.replicas > 1 else [""]
    observing = agent.settings.agent.mode is Mode.OBSERVE
    for resource, unit, part in _shares(units, check.mig_strategy, options):
        # No fault need say so yet, or ever: it may be a mere warning, or the agent may have only a share of the node.
        out_of_reach = not observing and (driver_missing or unit.index is None)
        offer = DeviceOffer(unit, part, not out_of_reach and policy.may_start(ledger.verdict, [unit.subject]))
        found.setdefault(resource, {}).update({offer.uuid + suffix: offer for suffix in suffixes})
    return found


def _shares(
    units: Sequence[InventoryGpu], strategy: MigStrategy, options: PluginOptions
) -> Iterator[tuple[str, InventoryGpu, Part | None]]:
    profiles = Counter(part.profile for unit in units for part in unit.layout.parts)
    commonest = max(profiles, key=profiles.__getitem__, default="")
    for unit in units:
        if strategy is MigStrategy.MIXED and unit.layout.mig:
            yield from ((mig_resource(options, part.profile), unit, part) for part in unit.layout.parts)
        elif strategy is MigStrategy.SINGLE and (commonest or unit.layout.mig):  # a resource's devices must be alike
            yield from ((options.resource, unit, part) for part in unit.layout.parts if part.profile == commonest)
        else:
            yield options.resource, unit, None
