"""The files in examples/ work as they are."""

import json
from pathlib import Path

from agents import nodevet

from nodevet.cli import wiring

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_deep_toml_changes_the_default_tests():
    checks = wiring.load(EXAMPLES / "deep.toml").checks
    assert (checks["dcgmi"].level, checks["nccl"].min_bandwidth) == (2, 100)


def test_scripts_with_the_names_of_default_tests_replace_them(tmp_path, machine):
    """The deep.toml of 0.1.0 had such tables."""
    script = tmp_path / "script"
    script.write_text("""#!/bin/sh\necho "{\\"outcome\\": \\"pass\\", \\"message\\": \\"the script of $1\\"}"\n""")
    script.chmod(0o755)
    tables = [
        f'[checks.{name}]\nkind = "script"\ngroups = ["deep"]\ncommand = ["{script}", "{name}"]\ntimeout = "10m"\n'
        for name in ("dcgmi", "nccl")
    ]
    (config := tmp_path / "deep.toml").write_text("".join([f'[agent]\nroot = "{machine.root}"\n', *tables]))
    done = nodevet("check", "--config", config, "--group", "deep", "--json")
    messages = {each["name"]: each["message"] for each in json.loads(done.stdout)["checks"]}
    assert (messages["dcgmi"], messages["nccl"]) == ("the script of dcgmi", "the script of nccl")


def test_the_manual_shows_the_plug_in_as_it_is():
    page = (EXAMPLES.parent / "docs/develop/writing-a-check.md").read_text()
    assert (EXAMPLES / "plug-in/nodevet_fans.py").read_text() in page
