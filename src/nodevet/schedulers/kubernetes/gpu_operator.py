"""What NVIDIA's GPU Operator is doing to the node, as its labels tell. Pure functions."""

from collections.abc import Collection, Mapping

from nodevet.model import Verdict

UPGRADE, MIG, DEPLOY = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/mig.config.state", "nvidia.com/gpu.deploy."
# An upgrade that is only queued may wait for days, and one that failed should be judged.
_NOT_UPGRADING = ("", "upgrade-required", "upgrade-done", "upgrade-failed")


def work_under_way(labels: Mapping[str, str]) -> str:
    """The reason for maintenance, or ""."""
    paused = " ".join(value for name, value in labels.items() if name.startswith(DEPLOY))
    if labels.get(UPGRADE) == "upgrade-failed" or labels.get(MIG) == "failed":
        paused = ""  # these labels are then left behind
    if labels.get(UPGRADE, "") not in _NOT_UPGRADING or "paused-for-driver-upgrade" in paused:
        return "the GPU Operator is upgrading the driver"
    if labels.get(MIG) in ("pending", "rebooting") or "paused-for-mig-change" in paused:
        return "the GPU Operator is changing the MIG layout"
    return ""


def needs_the_node(labels: Mapping[str, str], verdict: Verdict, driverless: Collection[str]) -> bool:
    """Whether its pods, which tolerate none of our taints, must get here. `driverless` checks lack a driver."""
    if work_under_way(labels) or labels.get(UPGRADE) == "upgrade-failed":
        return True
    if not driverless:
        return False
    if deploy := labels.get(f"{DEPLOY}driver"):
        return deploy == "true"
    # It labels a new node only once Node Feature Discovery's pod has run there.
    causes = {*verdict.waiting_for, *(fault.check for fault in verdict.faults if fault.stops_work)}
    return bool(causes) and causes <= set(driverless)
