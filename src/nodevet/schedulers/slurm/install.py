"""Writes the hook scripts that slurm.conf names."""

import shlex
import sys
from pathlib import Path

from nodevet.errors import BadInput
from nodevet.runtime.files import write_atomically

SIGNATURE = "# Written by `nodevet slurm install`."
_KEYS = {"prolog": "Prolog", "epilog": "Epilog", "healthcheck": "HealthCheckProgram"}
_LINES = """\
HealthCheckInterval=300
HealthCheckNodeState=ANY
PrologEpilogTimeout=120
RequeueExit=75
# Add these two to what the keys hold already:
PrologFlags=Alloc
SchedulerParameters=nohold_on_prolog_fail
"""


def install(folder: Path, options: list[str]) -> str:
    """Writes the scripts, and returns the lines for slurm.conf."""
    paths = {hook: folder.absolute() / f"nodevet-{hook}" for hook in _KEYS}
    if any(character.isspace() or character in "#*?[" for character in str(folder.absolute())):
        raise BadInput(f"slurm.conf cannot name a program in {folder.absolute()}; choose a plainer path")
    for path in paths.values():
        if path.exists() and SIGNATURE.encode() not in path.read_bytes():
            raise BadInput(f"{path} is not ours; move it away, or choose another folder")
    folder.mkdir(0o755, parents=True, exist_ok=True)
    for hook, path in paths.items():
        write_atomically(path, _script(hook, options).encode(), 0o755, concurrent=True)  # a job may start at any moment
    return "".join(f"{_KEYS[hook]}={path}\n" for hook, path in paths.items()) + _LINES


def _script(hook: str, options: list[str]) -> str:
    # Slurm gives a hook no PATH. And an installation that has gone missing must not drain every node.
    beside = Path(sys.executable).with_name("nodevet")
    program = [str(beside)] if beside.exists() else [sys.executable, "-m", "nodevet"]
    end = '[ "$?" -ne 1 ]' if hook == "prolog" else "exit 0"
    return f"#!/bin/sh\n{SIGNATURE}\n{shlex.join([*program, 'slurm', hook, *options])}\n{end}\n"
