"""The `[slurm]` table."""

from pathlib import Path

from msgspec import Struct

from nodevet.config import Duration, OptionError
from nodevet.schedulers.slurm.command_options import TIMEOUT


class SlurmOptions(Struct, frozen=True, kw_only=True):
    bin_dir: Path | None = None
    conf: Path | None = None
    every: Duration = Duration(60)
    timeout: Duration = TIMEOUT
    features: bool = True
    maintenance: bool = True
    evict: bool = False
    max_requeues: int = 3

    def __post_init__(self) -> None:
        for key in ("every", "timeout"):
            if getattr(self, key) < 0.1:
                raise OptionError(key, "must be at least 0.1s")
        if self.max_requeues < 0:
            raise OptionError("max_requeues", "must not be negative")
