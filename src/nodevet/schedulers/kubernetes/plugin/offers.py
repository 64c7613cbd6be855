"""Works out the devices of each resource, and their health, from the GPUs and the verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from nodevet import policy
from nodevet.agent.handle import AgentHandle, InventoryGpu, MigDevice, MigStrategy
from nodevet.model import Subject
from nodevet.schedulers.kubernetes.options import KubernetesOptions


class DeviceOffer(Struct, frozen=True):
    """One device, as the kubelet counts them: a GPU, a MIG device, or a replica of either."""

    gpu: InventoryGpu
    part: MigDevice | None
    healthy: bool

    @property
    def uuid(self) -> str:
        return (self.part or self.gpu).uuid


Offers = dict[str, DeviceOffer]  # by the device's id


def mig_resource(options: KubernetesOptions, profile: str) -> str:
    return f"{options.resource.partition('/')[0]}/mig-{profile}"


def offers_by_resource(handle: AgentHandle, options: KubernetesOptions, driver_missing: bool) -> dict[str, Offers]:
    found: dict[str, Offers] = {options.resource: {}}
    if not (inventory := handle.gpus()):
        return found
    suffixes = [f"::{n}" for n in range(options.replicas)] if options.replicas > 1 else [""]
    lost = {
        fault.subject for fault in handle.verdict.faults if fault.code == "gpu-lost"
    }  # the driver may list it still
    # While a hold of the whole node waits, its taint keeps new pods out. One that was placed before must get its GPUs.
    verdict = handle.verdict
    tainted = bool(verdict.closing_hold and not verdict.closing_hold.subjects)
    for resource, gpu, part in _devices(inventory.gpus, inventory.mig_strategy, options):
        # No fault need stop work for this, as in observe mode. A pod that got such a GPU could not even start.
        out_of_reach = driver_missing or gpu.index is None or bool(lost & {gpu.subject, Subject.NODE})
        offer = DeviceOffer(gpu, part, not out_of_reach and bool(policy.admit(verdict, [gpu.subject], counted=tainted)))
        found.setdefault(resource, {}).update({offer.uuid + suffix: offer for suffix in suffixes})
    return found


def _devices(
    gpus: Sequence[InventoryGpu], strategy: MigStrategy, options: KubernetesOptions
) -> Iterator[tuple[str, InventoryGpu, MigDevice | None]]:
    profiles = Counter(part.profile for gpu in gpus for part in gpu.layout.parts)
    commonest = max(profiles, key=profiles.__getitem__, default="")
    for gpu in gpus:
        if strategy is MigStrategy.MIXED and gpu.layout.mig:
            yield from ((mig_resource(options, part.profile), gpu, part) for part in gpu.layout.parts)
        elif strategy is MigStrategy.SINGLE and (commonest or gpu.layout.mig):  # a resource's devices must be alike
            yield from ((options.resource, gpu, part) for part in gpu.layout.parts if part.profile == commonest)
        else:
            yield options.resource, gpu, None
