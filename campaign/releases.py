"""Which code a node's programs run: this tree's or that of 0.1.0, with more patience or with a sabotage."""

import compileall
import subprocess
from pathlib import Path
from typing import NamedTuple

import nodevet
from campaign import SABOTAGE

HERE = Path(__file__).parent
OLD = "dd43a10"  # 0.1.0
_GIT = "git", "-C", HERE.parent


class Release(NamedTuple):
    source: Path
    patience: dict[str, str]  # by program: see patience/sitecustomize.py
    sabotage: str | None = None
    old: bool = False

    def environment(self, program):
        """For an `agent`, a `guard`, a `hook` or the `hub`."""
        if SABOTAGE.get(self.sabotage) == program:
            return {"PYTHONPATH": f"{HERE / 'sabotage'}:{self.source}", "CAMPAIGN_SABOTAGE": self.sabotage}
        if program in self.patience:
            return {"PYTHONPATH": f"{HERE / 'patience'}:{self.source}", "CAMPAIGN_PATIENCE": self.patience[program]}
        return {"PYTHONPATH": str(self.source)}


def current(sabotage):
    """On a busy machine, a killed agent can take over 10 s to come back, and the hub over 2 s to answer."""
    patience = {"guard": "nodevet.jobs.answers:RESTART=60", "agent": "nodevet.policy.cap:ASK_FOR=10"}
    return Release(Path(nodevet.__file__).parents[1], patience, sabotage)


def has_old():
    return not subprocess.run([*_GIT, "cat-file", "-e", f"{OLD}^{{commit}}"], capture_output=True).returncode


def unpack_old(folder):
    """It runs on this tree's dependencies."""
    folder.mkdir()
    subprocess.run(
        ["tar", "-x", "-C", folder], input=subprocess.check_output([*_GIT, "archive", OLD, "src"]), check=True
    )
    compileall.compile_dir(folder, quiet=1)
    return Release(folder / "src", {"guard": "nodevet.schedulers.guard.run:RESTART=60"}, old=True)
