"""The short form of the fault campaign, and proof that it can fail."""

import subprocess
import sys

import pytest
from peers.programs import CHECKOUT, program

pytestmark = pytest.mark.timeout(400)  # it waits two minutes before it calls a node stuck


def campaign(folder, *options):
    """Its exit status, its output, and the assertions that failed."""
    for name in ("scontrol", "bindfs"):
        program(name)
    command = sys.executable, "-m", "campaign", "--out", folder, *options
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    failed = [line.removeprefix("FAILED ") for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return done.returncode, done.stdout, failed


def test_every_assertion_holds(tmp_path):
    status, output, failed = campaign(tmp_path)
    assert (status, failed) == (0, []), output
    assert "41 injections" in output


def test_it_fails_when_a_worn_gpu_is_trusted_too_soon(tmp_path):
    status, output, failed = campaign(tmp_path, "--nodes", "1", "--sabotage", "trusting")
    assert status == 1 and "no fault cleared without evidence" in failed, output
    assert "before gpu_worn was mended" in output
