"""Which pod holds which GPU, whichever plugin gave it out."""

import re
from collections.abc import Sequence

from nodevet.agent.core import Agent
from nodevet.checks.gpu.inventory import InventoryGpu
from nodevet.schedulers.kubernetes.plugin import kubelet
from nodevet.schedulers.kubernetes.plugin.kubelet import Unanswered
from nodevet.schedulers.kubernetes.plugin.offers import gpu_check, mig_resource
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions

__all__ = ["Unanswered", "holders"]


async def holders(agent: Agent, options: PluginOptions) -> dict[tuple[str, str], set[str]]:
    """By namespace and pod, the subjects of its GPUs. An id that fits no GPU is given as it is."""
    reply, check = await kubelet.pods(options.kubelet_dir), gpu_check(agent)
    units = check.inventory() if check else []
    families = "nvidia.com/gpu", "nvidia.com/mig-", mig_resource(options, "")
    held: dict[tuple[str, str], set[str]] = {}
    for pod in reply.pods:
        for share in (share for container in pod.containers for share in container.shares):
            if share.resource == options.resource or share.resource.startswith(families):
                for name in share.ids:
                    held.setdefault((pod.namespace, pod.name), set()).update(place(name, units) or {name})
    return held


def place(name: str, units: Sequence[InventoryGpu]) -> set[str]:
    """The GPUs that a device's id may mean. Two can share an index, when one of them is lost."""
    name = name.partition("::")[0].lower()
    if by_index := re.fullmatch(r"([0-9]{1,6})(:[0-9]+)?", name):
        return {unit.subject for unit in units if unit.index == int(by_index[1])}
    name = name.replace("mig-gpu-", "gpu-").partition("/")[0]  # the old name of a MIG device: MIG-GPU-uuid/1/0
    return {
        unit.subject
        for unit in units
        if name in (uuid.lower() for uuid in (unit.uuid, *(part.uuid for part in unit.layout.parts)))
    }
