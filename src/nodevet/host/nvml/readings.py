"""What NVML said, as plain data. None always means that it didn't say, and never zero."""

from datetime import datetime
from enum import IntEnum

from msgspec import Struct


class NvmlStatus(IntEnum):
    """The return codes that we tell apart."""

    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    IRQ_ISSUE = 11
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    CORRUPTED_INFOROM = 14
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    NOT_READY = 27
    GPU_NOT_FOUND = 28
    UNKNOWN = 999

    @classmethod
    def spell(cls, code: int) -> str:
        return next((f"NVML_ERROR_{status.name}" for status in cls if status == code), f"NVML error {code}")


class FabricInfo(Struct):
    """A GPU's place in the NVLink fabric."""

    state: int  # 0 no fabric, 1 not started, 2 in progress, 3 completed
    status: int
    cluster: str  # empty for the all-zero UUID of a fabric within one node
    clique: int
    mask: int = 0
    summary: int = 0


class MigReading(Struct):
    uuid: str = ""
    name: str = ""
    attributes: dict[str, int] = {}
    gpu_instance: int | None = None
    compute_instance: int | None = None


class GpuReading(Struct):
    """What one poll read from one GPU."""

    index: int
    answered: bool = False
    hung: bool = False  # with neither, the poll ended before its turn
    refusal: int = 0  # the code with which NVML would not even say which GPU this is
    errors: dict[str, int] = {}  # by call; a feature that the card or library lacks is no error
    address: str = ""
    uuid: str = ""
    product: str = ""
    serial: str = ""
    slot: str = ""
    vbios: str = ""
    minor: int | None = None
    memory: int = 0  # bytes
    capability: tuple[int, int] = (0, 0)
    action: int | None = None
    corrected: int | None = None
    uncorrected: int | None = None
    remap_pending: int | None = None
    remap_failed: int | None = None
    repair_pending: int | None = None
    retired: int | None = None
    retire_pending: int | None = None
    sram_exceeded: int | None = None
    clock_reasons: int | None = None
    width: int | None = None
    max_width: int | None = None
    cpu_links: int | None = None  # NVLink-C2C
    links: int | None = None  # those that are up
    peers: list[str] | None = None  # the PCI address at the far end of each
    link_errors: dict[str, int] = {}
    fabric: FabricInfo | None = None
    mig: bool | None = None  # None if it can't do MIG
    slices: list[MigReading] = []
    pids: list[int] = []  # of the processes that compute on it
    generation: int | None = None  # of its PCIe link
    at_full_power: bool = False  # it worked in the state P0, before and after that was read
    max_generation: int | None = None
    compute_mode: int | None = None
    clock: int | None = None  # the application clock, in MHz
    default_clock: int | None = None
    power_limit: int | None = None  # mW
    default_power_limit: int | None = None
    # These four are read only while the GPU is busy.
    temperature: int | None = None  # degrees C
    sm_clock: int | None = None  # MHz
    utilization: int | None = None  # the percentage of the time in which a kernel ran
    power: int | None = None  # mW that it draws

    @property
    def busy(self) -> bool:
        return bool(self.pids)

    @property
    def usable(self) -> bool:
        return self.answered and not self.refusal and NvmlStatus.GPU_IS_LOST not in self.errors.values()


class NvmlPoll(Struct):
    error: int = 0  # the code with which NVML would not start
    hung: bool = False  # and no one GPU is to blame
    hang_detail: str = ""
    crash: str = ""
    driver: str = ""
    cuda: int = 0  # 12040 is 12.4
    gpus: list[GpuReading] = []

    @property
    def counted(self) -> bool:
        """Whether `gpus` is all that there is for this process, even if that is none."""
        nothing = (NvmlStatus.LIBRARY_NOT_FOUND, NvmlStatus.DRIVER_NOT_LOADED, NvmlStatus.GPU_NOT_FOUND)
        return bool(self.gpus) or self.error in nothing or not (self.error or self.hung or self.crash)


class NvmlEvent(Struct, frozen=True):
    address: str
    xid: int
    time: datetime
