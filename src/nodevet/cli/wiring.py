"""The list of schedulers, and reading a configuration with their tables. Each is imported only if it is configured."""

import importlib
from pathlib import Path
from typing import Any

from nodevet.agent import settings
from nodevet.agent.handle import Integration
from nodevet.config import Table, decode
from nodevet.errors import needs_extra

SCHEDULERS = ("slurm", "kubernetes")  # each names a folder of schedulers/, a table, and any extra that it needs


def integration(name: str) -> Integration[Any]:
    with needs_extra(name, f"[{name}]"):
        found: Integration[Any] = importlib.import_module(f"nodevet.schedulers.{name}.integration").INTEGRATION
    return found


def load(file: Path | None, **overrides: object) -> settings.Settings:
    return settings.load(file, TABLE_READERS, **overrides)


def _read_options(table: Table) -> object:
    return decode(table, integration(table.name).options)


TABLE_READERS = dict.fromkeys(SCHEDULERS, _read_options)
