"""What NVIDIA's GPU Operator is doing to the node, as its labels tell, and whether the cluster has one."""

import contextlib
from collections.abc import Collection, Mapping

from msgspec import Struct

from nodevet.model import Verdict
from nodevet.schedulers.kubernetes.api_server import FORBIDDEN, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError

UPGRADE, MIG, DEPLOY = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/mig.config.state", "nvidia.com/gpu.deploy."
# In the first states, which may last for days, jobs still run on the old driver. One that failed should be judged.
_NOT_UPGRADING = ("", "upgrade-required", "cordon-required", "wait-for-jobs-required", "upgrade-done", "upgrade-failed")
LONGEST_WORK = 7200.0  # seconds; a label may have been left behind
DRIVER_ARRIVES_WITHIN = 1200.0
ASK_EVERY = 30.0  # seconds, while a driver is missing: an Operator may be installed after the node has joined
NFD = "feature.node.kubernetes.io/"
NVIDIA_POLICIES, AMD_POLICIES = ("nvidia.com", "clusterpolicies"), ("amd.com", "deviceconfigs")
NVIDIA_DRIVERS = "nvidia.com", "nvidiadrivers"  # with DRA, the Operator has these and no ClusterPolicy


class _DriverSpec(Struct, frozen=True):
    enabled: bool = True  # NVIDIA's key
    enable: bool = True  # AMD's


class _OperatorSpec(Struct, frozen=True):
    driver: _DriverSpec = _DriverSpec()


class _OperatorPolicy(Struct):
    spec: _OperatorSpec = _OperatorSpec()


async def installs_drivers(api: ApiServer, group: str, resource: str) -> bool | None:
    """Whether an Operator is set up to install drivers. None if the cluster shows no such Operator."""
    if not (path := await api.find_resource(group, resource)):
        return None
    try:
        drivers = [each.spec.driver async for each in api.objects(path, _OperatorPolicy)]
    except KubernetesError as error:
        if error.status != FORBIDDEN:
            raise
        return True  # its resource type is the only evidence that we may see
    return any(driver.enabled and driver.enable for driver in drivers) if drivers else None


def find_work(labels: Mapping[str, str]) -> str | None:
    """The work that is under way, as a reason for maintenance."""
    failed = labels.get(UPGRADE) == "upgrade-failed" or labels.get(MIG) == "failed"  # the pauses are then left behind
    paused = {name: value for name, value in sorted(labels.items()) if name.startswith(DEPLOY) and not failed}
    upgrading = [UPGRADE] if labels.get(UPGRADE, "") not in _NOT_UPGRADING else []
    upgrading += [name for name, value in paused.items() if "paused-for-driver-upgrade" in value]
    dividing = [MIG] if labels.get(MIG) in ("pending", "rebooting") else []
    dividing += [name for name, value in paused.items() if "paused-for-mig-change" in value]
    for names, doing in ((upgrading, "upgrading the driver"), (dividing, "changing the MIG layout")):
        if names:
            return f"the GPU Operator is {doing}, says the label {names[0]}"
    return None


class GpuOperator:
    """Follows the Operator's work over time. `now` is a monotonic time, in seconds."""

    def __init__(self) -> None:
        self._work: str | None = None
        self._work_ends = 0.0
        self._driver_due: float | None = None
        self._nvidia_installs: bool | None = None
        self._amd_installs: bool | None = None
        self._ask_at = 0.0

    async def look_in_cluster(self, api: ApiServer, now: float) -> None:
        """Finds out whether the cluster has an Operator. If the API server can't tell, the last answer stands."""
        if now >= self._ask_at:
            self._ask_at = now + ASK_EVERY
            with contextlib.suppress(KubernetesError):
                by_policy = await installs_drivers(api, *NVIDIA_POLICIES)
                self._nvidia_installs = await installs_drivers(api, *NVIDIA_DRIVERS) if by_policy is None else by_policy
                self._amd_installs = await installs_drivers(api, *AMD_POLICIES)

    def current_work(self, labels: Mapping[str, str], now: float) -> str | None:
        """The work that is under way, unless its labels have stood for too long."""
        if (work := find_work(labels)) != self._work:
            self._work = work
            self._work_ends = now + LONGEST_WORK
        return work if now < self._work_ends else None

    def dismiss_work(self) -> None:
        """Ignores the current work, until the labels tell of other work."""
        self._work_ends = 0.0

    def needs_node(self, labels: Mapping[str, str], verdict: Verdict, driverless: Collection[str], now: float) -> bool:
        """Whether its pods, which tolerate none of our taints, must get here. `driverless` checks lack a driver."""
        if self.current_work(labels, now):
            return True
        awaited = driverless and self._brings_driver(labels, verdict)
        if not awaited and labels.get(UPGRADE) != "upgrade-failed":
            self._driver_due = None
            return False
        self._driver_due = self._driver_due or now + DRIVER_ARRIVES_WITHIN
        causes = {
            *(verdict.waiting_for if verdict.starting else ()),
            *(fault.check for fault in verdict.faults if fault.stops_work),
        }
        # Another check may be failing only for want of the driver; if it goes on, the node is bad anyway.
        return now < self._driver_due or bool(awaited and causes <= set(driverless))

    def _brings_driver(self, labels: Mapping[str, str], verdict: Verdict) -> bool:
        if self._amd_installs and not any(gpu.uuid for gpu in verdict.gpus):  # no GPU has ever answered here
            return True
        if self._nvidia_installs is False or labels.get(f"{DEPLOY}operands") == "false":
            return False
        if f"{DEPLOY}driver" in labels:
            return labels[f"{DEPLOY}driver"] == "true"
        # It labels a new node only once Node Feature Discovery's pod has run there, and has seen NVIDIA's PCI id.
        features = [name for name in labels if name.startswith(f"{NFD}pci-")]
        return bool(self._nvidia_installs) and (not features or any("10de" in name for name in features))
