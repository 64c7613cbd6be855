"""What NVIDIA's GPU Operator is doing to the node, as its labels tell."""

from collections.abc import Collection, Mapping

from nodevet.model import Verdict

UPGRADE, MIG, DEPLOY = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/mig.config.state", "nvidia.com/gpu.deploy."
# In the first states, which may last for days, jobs still run on the old driver. One that failed should be judged.
_NOT_UPGRADING = ("", "upgrade-required", "cordon-required", "wait-for-jobs-required", "upgrade-done", "upgrade-failed")
LONGEST_WORK = 7200.0  # seconds; a label may have been left behind
DRIVER_ARRIVES_WITHIN = 1200.0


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
        # It labels a new node only once Node Feature Discovery's pod has run there.
        awaited = driverless and labels.get(f"{DEPLOY}driver", "true") == "true"
        if not awaited and labels.get(UPGRADE) != "upgrade-failed":
            self._driver_due = None
            return False
        self._driver_due = self._driver_due or now + DRIVER_ARRIVES_WITHIN
        causes = {*verdict.waiting_for, *(fault.check for fault in verdict.faults if fault.stops_work)}
        # Another check may be failing only for want of the driver; if it goes on, the node is bad anyway.
        return now < self._driver_due or bool(awaited and causes <= set(driverless))
