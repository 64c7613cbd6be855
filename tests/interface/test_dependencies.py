"""`pyproject.toml` declares what the source imports, and nothing else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src/nodevet"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {"hub": "hub", "kubernetes": "schedulers/kubernetes", "notify": "notify"}  # the folder that may use each
# The code that imports Ray or PyTorch runs in their own Python, and `_sha2` is part of Python from 3.12 on.
PROVIDED = {"nodevet", "ray", "torch", "_sha2"}


def declared(requirements):
    return {re.match(r"[\w-]+", each)[0].lower() for each in requirements}


def imported(paths):
    """The distributions that these files import from."""
    modules = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - PROVIDED
    distributions = packages_distributions()
    return {distributions.get(package, [package])[0].lower().replace("_", "-") for package in packages}


def test_the_core_declares_what_it_imports():
    optional = {path for folder in EXTRAS.values() for path in (SOURCE / folder).rglob("*.py")}
    assert imported(set(SOURCE.rglob("*.py")) - optional) == declared(PROJECT["dependencies"])


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_declares_what_its_folder_imports(extra):
    beyond_the_core = imported((SOURCE / EXTRAS[extra]).rglob("*.py")) - declared(PROJECT["dependencies"])
    assert beyond_the_core == declared(PROJECT["optional-dependencies"][extra])
