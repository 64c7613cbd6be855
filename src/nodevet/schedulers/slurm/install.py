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
    # The site's first, as it cleans up. But on a bad node it may hang, and a job that exited 75 must be requeued.
    "epilog": '[ "$SLURM_JOB_EXIT_CODE2" != 75:0 ] || {{ {ours}; {site}; exit; }}\n'
    '{site}\nstatus=$?\n{ours}\nexit "$status"',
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
        if lost := [path for path in site if path.endswith(WITH_SITE) and not Path(path).exists()]:
            advice = "only that script knows your own programs, so copy it from another node, or give --replace"
            raise BadInput(f"slurm.conf names {lost[0]}, which is missing here; {advice}")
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


def is_plain_hook(program: str) -> bool:
    return Path(program).name in {f"nodevet-{hook}" for hook in KEYS}


def missing_hooks(config: Mapping[str, str]) -> dict[str, str]:
    """Each script of ours that slurm.conf names and this node lacks, by its key."""
    named = ((key, program) for key in KEYS.values() for program in programs_of(config, key))
    return {key: path for key, path in named if is_plain_hook(path.removesuffix(WITH_SITE)) and not Path(path).exists()}


def steps_to_uninstall(config: Mapping[str, str]) -> list[str]:
    """What to change in slurm.conf, so that it runs only the site's own programs again."""
    steps = []
    for hook, key in KEYS.items():
        for program in programs_of(config, key):
            if program.endswith(WITH_SITE):
                steps.append(f"set {key} back to {' and '.join(_site_programs_in(program)) or 'your own program'}")
            elif is_plain_hook(program):
                steps.append(f"remove {key}={program}")
            elif _runs_our_hook(program, hook):
                steps.append(f"take our hook out of {key}={program}")
    return steps


def _site_programs_in(script: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        if call := re.search(r"^site (.*)", Path(script).read_text(), re.MULTILINE):
            return shlex.split(call[1])
    return []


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
