"""nodevet's PyTorch test. Its arguments are the plan, and then the name and the source of each module."""

from __future__ import annotations

import importlib
import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "nodevet.checks.pytorch.probe"


class SourceImporter:
    """Imports the probe's modules from text, since this interpreter may be unable to read nodevet's files."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "nodevet":
            return None
        return ModuleSpec(name, self, is_package=name not in self._sources)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources.get(module.__name__, ""), module.__name__, "exec"), vars(module))


if __name__ == "__main__":
    sources = {f"{PACKAGE}.{sys.argv[at]}": sys.argv[at + 1] for at in range(2, len(sys.argv), 2)}
    sys.meta_path.insert(0, SourceImporter(sources))
    importlib.import_module(f"{PACKAGE}.coordinator").main(json.loads(sys.argv[1]))
