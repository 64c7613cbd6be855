"""The campaign's sabotage patches internal names, so a rename must not go unnoticed."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

CAMPAIGN = Path(__file__).parents[2] / "campaign"


def start_python(sabotage, *path):
    folders = os.pathsep.join(map(str, (CAMPAIGN / "sabotage", *path)))
    env = {**os.environ, "PYTHONPATH": folders, "CAMPAIGN_SABOTAGE": sabotage}
    return subprocess.run([sys.executable, "-c", "print('started')"], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("sabotage", runpy.run_path(str(CAMPAIGN / "__init__.py"))["SABOTAGE"])
def test_each_sabotage_finds_what_it_patches(sabotage):
    done = start_python(sabotage)
    assert (done.stdout, done.stderr) == ("started\n", "")


def test_no_agent_starts_if_a_patched_name_is_gone(tmp_path):
    (package := tmp_path / "nodevet").mkdir()
    (package / "__init__.py").touch()
    (package / "policy.py").touch()
    (package / "model").symlink_to(CAMPAIGN.parent / "src/nodevet/model")
    done = start_python("blind", tmp_path)
    assert (done.returncode, done.stdout) == (70, "")
    assert "has no attribute 'admit'" in done.stderr
