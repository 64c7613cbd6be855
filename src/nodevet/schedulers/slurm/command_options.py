"""The part of the `[slurm]` table that running Slurm's commands needs, for `nodevet nhc`, which reads no TOML."""

from pathlib import Path
from typing import NamedTuple

from nodevet.config import Duration

TIMEOUT = Duration(15)


class CommandOptions(NamedTuple):
    bin_dir: Path | None
    conf: Path | None
    timeout: Duration = TIMEOUT
