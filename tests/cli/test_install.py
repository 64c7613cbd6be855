"""What helps to set nodevet up: shell completion, and the advice for a missing extra."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from agents import NODEVET, nodevet

from nodevet.cli.app import SHELLS
from nodevet.errors import BadInput, needs_extra

TAB = """
eval "$(nodevet init --completion bash)"
COMP_WORDS=(nodevet "$@") COMP_CWORD=$#
_nodevet_completion nodevet
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"), [("sta", "status"), ("gate --fr", "--fresh"), ("slurm pro", "prolog"), ("nonsense --fr", "")]
)
def test_bash_completes(typed, offered):
    env = {**os.environ, "PATH": f"{Path(NODEVET[0]).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", TAB, "bash", *typed.split()], env=env, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")


@pytest.mark.parametrize("shell", SHELLS)
def test_each_shell_has_a_script(shell):
    assert f"_NODEVET_COMPLETE={shell}_complete" in nodevet("init", "--completion", shell).stdout


def test_a_stray_completion_variable_opens_no_gate(tmp_path):
    env = {**os.environ, "_NODEVET_COMPLETE": "bash_source"}
    assert nodevet("gate", "--json", "--endpoint", tmp_path / "none.sock", env=env).returncode == 3


def test_the_advice_for_a_missing_extra_names_this_python():
    with pytest.raises(BadInput, match="no_such_module is missing") as caught, needs_extra("hub", "the hub"):
        __import__("no_such_module")
    assert shlex.split(str(caught.value).partition("; run ")[2]) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        "nodevet[hub]",
    ]
