"""Finds a kind by its name: a module of this package, or a plug-in's entry point."""

import importlib
import pkgutil
import re
from pathlib import Path

from nodevet.checks.base import Check
from nodevet.config import suggest
from nodevet.errors import BadInput

ENTRY_POINTS = "nodevet.checks"


def kind_named(name: str) -> type[Check]:
    if kind := _find_built_in(name):
        return kind
    from importlib.metadata import entry_points  # slow to import, and `check` seldom needs it

    plug_ins = entry_points(group=ENTRY_POINTS)
    if name not in plug_ins.names:
        raise BadInput(f"unknown kind {name!r}; {suggest(name, [*built_in_kinds(), *plug_ins.names])}")
    try:
        loaded = plug_ins[name].load()
    except Exception as error:
        raise BadInput(f"the package that provides {name!r} failed to load: {error!r}") from None
    if not (isinstance(loaded, type) and issubclass(loaded, Check)):
        raise BadInput(f"the entry point {plug_ins[name].value} is not a subclass of nodevet.checks.Check")
    return loaded


def built_in_kinds() -> dict[str, type[Check]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return {name: kind for name in names if (kind := _find_built_in(name))}


def _find_built_in(name: str) -> type[Check] | None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        return None
    try:
        module = importlib.import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__package__}.{name}":
            raise
        return None
    kinds = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Check)]
    return next((kind for kind in kinds if kind.__struct_config__.tag == name), None)
