"""Reads the configuration together with the parts that lie above the agent. Each is imported only if configured."""

import importlib
from pathlib import Path
from types import ModuleType

from nodevet.agent import settings
from nodevet.config import Table, decode
from nodevet.errors import extra

SCHEDULERS = ("slurm", "kubernetes")


def part(name: str) -> ModuleType:
    """It has `Options`, `scheduler(agent, options)` and `async examine(settings, options)`."""
    with extra(name, f"[{name}]"):
        return importlib.import_module(f"nodevet.schedulers.{name}.part")


def load(file: Path | None, **overrides: object) -> settings.Settings:
    return settings.load(file, PARTS, **overrides)


def _options(table: Table) -> object:
    return decode(table, getattr(part(table.name), part(table.name).__all__[0]))


PARTS = dict.fromkeys(SCHEDULERS, _options)
