"""Writes the hook scripts that slurm.conf names. Where the site has a program there, one more script runs both."""

import contextlib
import glob
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from nodevet.errors import BadInput
from nodevet.runtime.files import write_atomically

SIGNATURE = "# Written by `nodevet slurm install`."
KEYS = {"prolog": "Prolog", "epilog": "Epilog", "healthcheck": "HealthCheckProgram"}
WITH_SITE = "-with-site"  # ends the name of a script that runs the site's programs too
# Slurm runs the matches of a pattern in reverse order, and stops at the first that fails.
_RUN_SITE = """\
site() {
    for pattern; do
        set --
        for program in $pattern; do set -- "$program" "$@"; done
        for program; do [ ! -e "$program" ] || "$program" || return; done
    done
}
"""
_BOTH = {
    "prolog": "{ours} || exit\n{site}",  # ours first: nobody would lift the drain for a failure of the site's
    "epilog": '{site}\nstatus=$?\n{ours}\nexit "$status"',  # the site's first: it cleans up
    "healthcheck": '{ours} &\n{site}\nstatus=$?\nwait\nexit "$status"',  # together: they share Slurm's 60 s
}


def install(folder: Path, options: list[str], config: Mapping[str, str]) -> dict[str, str]:
    """Writes the scripts. Returns the program for each key whose value in Slurm's `config` should change."""
    folder, scripts, programs = folder.absolute(), {}, {}
    if any(character.isspace() or character in "#*?[," for character in str(folder)):
        raise BadInput(f"slurm.conf cannot name a program in {folder}; choose a plainer path")
    for hook, key in KEYS.items():
        ours, site = folder / f"nodevet-{hook}", programs_of(config, key)
        scripts[ours] = _script(hook, options)
        if not site or (len(site) == 1 and Path(site[0]).name == ours.name):
            programs[key] = str(ours)
        elif not any(_runs_our_hook(pattern, hook) for pattern in site):
            both = ours.with_name(ours.name + WITH_SITE)
            scripts[both] = _script_for_both(hook, ours, site)
            programs[key] = str(both)
    for path in scripts:
        if path.exists() and SIGNATURE.encode() not in path.read_bytes():
            raise BadInput(f"{path} is not ours; move it away, or choose another folder")
    folder.mkdir(0o755, parents=True, exist_ok=True)
    for path, text in scripts.items():
        write_atomically(path, text.encode(), 0o755, concurrent=True)  # a job may start at any moment
    return programs


def programs_of(config: Mapping[str, str], key: str) -> list[str]:
    """The programs, or patterns for them, that a key names. From 24.05 there can be several."""
    return [*filter(None, re.split(r",(?=/)", config.get(key.lower(), "")))]


def keys_naming_our_hooks(config: Mapping[str, str]) -> list[str]:
    return [key for hook, key in KEYS.items() if any(_runs_our_hook(each, hook) for each in programs_of(config, key))]


def _runs_our_hook(pattern: str, hook: str) -> bool:
    """Whether a program is our hook, or a script that calls it."""
    calls = re.compile(rf"^[^#\n]*nodevet(-|['\"]? slurm ){hook}\b".encode(), re.MULTILINE)
    for path in map(Path, glob.glob(pattern)):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if calls.search(file.read(65536)):
                return True
    return Path(pattern).name.startswith(f"nodevet-{hook}")


def _script(hook: str, options: list[str]) -> str:
    # Slurm gives a hook no PATH. And an installation that has gone missing must not drain every node.
    beside = Path(sys.executable).with_name("nodevet")
    program = [str(beside)] if beside.exists() else [sys.executable, "-m", "nodevet"]
    end = '[ "$?" -ne 1 ]' if hook == "prolog" else "exit 0"
    return f"#!/bin/sh\n{SIGNATURE}\n{shlex.join([*program, 'slurm', hook, *options])}\n{end}\n"


def _script_for_both(hook: str, ours: Path, site: list[str]) -> str:
    body = _BOTH[hook].format(ours=shlex.quote(str(ours)), site=shlex.join(["site", *site]))
    return f"#!/bin/sh\n{SIGNATURE}\nIFS=\n{_RUN_SITE}{body}\n"
