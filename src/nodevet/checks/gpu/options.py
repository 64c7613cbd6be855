from nodevet.checks import Check, HostPath
from nodevet.config import Duration, OptionError, Size
from nodevet.host.gpu_inventory import MigStrategy


class GpuOptions(Check):
    """The options of `GpuCheck`, for the modules that judge by them."""

    count: int | None = None
    """How many GPUs there must be, at least. By default, those seen before and those on the PCI bus."""
    nvlinks: int | None = None
    """How many NVLinks must be up on each GPU. By default, as many as it has had before, and as its siblings have."""
    driver: tuple[str, ...] = ()
    """The driver's version, or several that will do. `580` stands for all that begin with `580.`."""
    memory: Size | None = None
    """The memory that each GPU must have, to within 10%. By default, as much as its siblings."""
    vbios: tuple[str, ...] = ()
    """The VBIOS version, or several that will do. By default, it is a warning to differ from most siblings."""
    mig: bool | None = None
    """Whether each GPU that can do MIG must have it on, or off. By default, it should be as on most siblings."""
    end_leftovers: bool = False
    """Kills [the processes that a finished Slurm job left](siblings.md#what-a-job-leaves-behind) on a GPU."""
    max_corrected: int = 1000
    """Corrected memory errors that one GPU may report within `window`."""
    max_link_errors: int = 100
    """How much each error counter of an NVLink may grow within `window`."""
    window: Duration = Duration(3600)
    """How long an error counts."""
    max_retired_pages: int = 59
    """Memory pages that a GPU older than Ampere may have retired."""
    slowdown_for: Duration | None = None
    """How long the hardware must keep slowing the clocks before it counts. By default, twice `every`."""
    lagging_for: Duration | None = None
    """How long a busy GPU must stay [hotter or slower](returning.md#a-gpu-that-lags-under-a-job) than its siblings.
    By default, ten times `every`."""
    imex_nodes: HostPath = HostPath("/etc/nvidia-imex/nodes_config.cfg")
    """The IMEX nodes file, under the driver's root, for the label `nvidia.com/gpu.imex-domain`."""
    mig_strategy: MigStrategy = MigStrategy.NONE
    """How the labels describe MIG devices, as in GPU Feature Discovery: `none`, `single` or `mixed`."""
    timeout: Duration = Duration(19)
    """Two tries end just before NVRx must be answered."""
    groups: tuple[str, ...] = ("gpu",)

    @property
    def lags_for(self) -> float:
        return self.every * 10 if self.lagging_for is None else self.lagging_for

    def __post_init__(self) -> None:
        for name in ("count", "nvlinks", "max_corrected", "max_link_errors", "max_retired_pages"):
            if (getattr(self, name) or 0) < 0:
                raise OptionError(name, "must be 0 or more")
        for name in ("driver", "vbios"):
            if not all(getattr(self, name)):
                raise OptionError(name, "a version must not be empty")
