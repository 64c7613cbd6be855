"""The options of the kind `nccl_tests`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from nodevet.checks.vendor.base import VendorTest
from nodevet.config import OptionError
from nodevet.host import Host
from nodevet.model import Finding

if TYPE_CHECKING:
    from nodevet.checks.active.gpus import TargetGpu
    from nodevet.checks.vendor.plan import VendorPlan

START_SECONDS, SECONDS_PER_GPU = 3.0, 1.0  # nearly all of it goes into making contexts and connecting them
CHOOSING_GPUS = ("-g", "--ngpus", "-t", "--nthreads")


class NcclTests(VendorTest, tag="nccl_tests"):
    """An all-reduce among the node's GPUs gives the right values, with `all_reduce_perf` from nccl-tests.

    It measures the bus bandwidth. See [NVIDIA's tests](vendor-tests.md#nccl-tests).

    Codes: `wrong-answer`, `nccl-slow`, `gpu-count`, `cuda-error`, `hung`.
    """

    min_bandwidth: float | None = None
    """The least bus bandwidth at the largest size, in GB/s. With or without it, the node is compared with its peers."""

    only_given_gpus: ClassVar[bool] = True
    usual_program: ClassVar[str] = "all_reduce_perf"
    package: ClassVar[str] = "nccl-tests"
    folders: ClassVar[tuple[str, ...]] = (
        "/opt/nccl-tests/build",
        "/opt/nccl-tests/bin",
        "/opt/nccl_tests/build",
        "/usr/local/nccl-tests/build",
        "/usr/local/bin",
        "/usr/bin",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_bandwidth is not None and not 0 < self.min_bandwidth < math.inf:
            raise OptionError("min_bandwidth", "give a number of GB/s above 0, or leave it out")

    def find_unfit(self, gpus: "Sequence[TargetGpu]") -> dict[str, str]:
        if self.arguments.has(*CHOOSING_GPUS):
            return {}
        models = [gpu.device.product for gpu in gpus]
        usual = max(models, key=models.count, default="")  # a card for the display would set the speed of all
        return {
            gpu.subject: "a collective needs two GPUs, and is run on the node's most common model"
            for gpu in gpus
            if gpu.device.product != usual or models.count(usual) < 2
        }

    def estimate_seconds(self, gpus: int) -> float:
        return START_SECONDS + SECONDS_PER_GPU * gpus

    async def run_program(self, host: Host, plan: "VendorPlan") -> list[Finding]:
        from nodevet.checks.nccl_tests.running import run_collective

        return await run_collective(self, host, plan)
