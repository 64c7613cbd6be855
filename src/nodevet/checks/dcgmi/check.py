"""The options of the kind `dcgmi`."""

from typing import TYPE_CHECKING, ClassVar

from nodevet.checks.vendor.base import VendorTest
from nodevet.config import OptionError
from nodevet.host import Host
from nodevet.model import Finding

if TYPE_CHECKING:
    from nodevet.checks.vendor.plan import VendorPlan

LEVEL_SECONDS = {1: 10.0, 2: 120.0, 3: 900.0, 4: 5400.0}  # those of 2 and 3 are from `dcgmi diag --help`


class Dcgmi(VendorTest, tag="dcgmi"):
    """NVIDIA's diagnostic, `dcgmi diag`, passes on each GPU. See [NVIDIA's tests](vendor-tests.md#dcgm).

    Codes: `wrong-answer`, `dcgm-memory`, `dcgm-pcie`, `dcgm-nvlink`, `dcgm-nvswitch`, `dcgm-thermal`, `dcgm-power`,
    `dcgm-slow`, `dcgm-xid`, `dcgm-recovery`, `dcgm-setting`, `dcgm-failed`, `cuda-error`, `hung`.
    """

    level: int = 1
    """From 1 to 4. Level 1 takes seconds and loads no GPU. Level 2 takes about 2 minutes, and level 3 about 15."""

    usual_program: ClassVar[str] = "dcgmi"
    package: ClassVar[str] = "DCGM"
    folders: ClassVar[tuple[str, ...]] = ("/usr/bin", "/usr/local/bin", "/usr/local/dcgm/bin")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level not in LEVEL_SECONDS:
            raise OptionError("level", "give 1, 2, 3 or 4")

    def estimate_seconds(self, gpus: int) -> float:
        return LEVEL_SECONDS[self.level]

    async def run_program(self, host: Host, plan: "VendorPlan") -> list[Finding]:
        from nodevet.checks.dcgmi.running import run_diagnostic

        return await run_diagnostic(self, host, plan)
