"""The options of the kind `nvbandwidth`."""

from typing import TYPE_CHECKING, ClassVar

from nodevet.checks.vendor.base import VendorTest
from nodevet.host import Host
from nodevet.model import Finding

if TYPE_CHECKING:
    from nodevet.checks.vendor.plan import VendorPlan

# Each cell of a matrix is about 8 GB of copies. A GPU has a context to make, and two cells over PCIe at 55 GB/s.
START_SECONDS, SECONDS_PER_GPU, SECONDS_PER_PAIR = 1.0, 0.9, 0.06


class Nvbandwidth(VendorTest, tag="nvbandwidth"):
    """Copies between the host and each GPU, and between each two GPUs, arrive intact, with NVIDIA's `nvbandwidth`.

    It measures their speeds. See [NVIDIA's tests](vendor-tests.md#nvbandwidth).

    Codes: `wrong-answer`, `cuda-error`, `hung`.
    """

    only_given_gpus: ClassVar[bool] = True
    usual_program: ClassVar[str] = "nvbandwidth"
    package: ClassVar[str] = "nvbandwidth or DCGM 4"
    folders: ClassVar[tuple[str, ...]] = (
        "/opt/nvbandwidth",
        "/opt/nvbandwidth/build",
        "/usr/local/bin",
        "/usr/bin",
        # DCGM's own copies. That for CUDA 12 also runs on newer drivers, and knows more GPUs.
        "/usr/libexec/datacenter-gpu-manager-4/plugins/cuda12",
        "/usr/libexec/datacenter-gpu-manager-4/plugins/cuda13",
    )

    def estimate_seconds(self, gpus: int) -> float:
        return START_SECONDS + SECONDS_PER_GPU * gpus + SECONDS_PER_PAIR * gpus * (gpus - 1)

    async def run_program(self, host: Host, plan: "VendorPlan") -> list[Finding]:
        from nodevet.checks.nvbandwidth.running import run_copies

        return await run_copies(self, host, plan)
