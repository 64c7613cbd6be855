"""What keeps `nodevet nhc` cheap, and its cost visible: what it imports, and how it ends."""

import os
import subprocess
import sys

from agents import NODEVET
from slurm.standin import Slurm

from nodevet.nhc import builtins

# A run takes about as long as NHC's, and each of these would add a hundredth to a tenth.
HEAVY = {"click", "rich", "msgspec", "tomllib", "dataclasses", "datetime", "decimal", "shutil", "random", "json"}
HEAVY |= {"importlib.metadata", "ClusterShell", "psutil", "grpclib", "re2", "_ssl"}
HEAVY |= {f"nodevet.{part}" for part in ("agent", "api", "checks", "jobs", "policy")}
LINES = (
    "check_hw_eth lo",
    "check_fs_mount_rw -t '/^(proc|none)$/' -f /proc",
    "check_fs_free / 0.5kB",
    "check_cmd_status true",
    "true",
)


def command(folder, *words):
    (folder / "nhc.conf").write_text("".join(f"* || {line}\n" for line in LINES))
    return [*NODEVET, "nhc", "-D", folder, "-l", "-", *words]


def imported_by(argv):
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, "WARNING" in done.stdout) == (0, False), done.stdout
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def heavy_imports(argv):
    """The heavy modules that the command imports, beyond any that this Python imports as it starts."""
    found = imported_by(argv)
    assert "nodevet.nhc.call" in found
    return (found - imported_by([sys.executable, "-c", ""])) & HEAVY


def test_a_run_that_resumes_the_node_imports_nothing_heavy(tmp_path):
    slurm = Slurm(tmp_path / "slurm")
    slurm.set(state="idle+drain", reason="NHC: fan")
    where = f"SLURM_SCONTROL={slurm.folder}/scontrol", f"SLURM_CONF={slurm.folder}/slurm.conf", "SLURMD_NODENAME=gpu017"
    assert heavy_imports(command(tmp_path, "NHC_RM=slurm", *where)) == set()
    assert slurm.reason == "none"


def test_no_built_in_imports_anything_heavy():
    modules = ", ".join(f"{builtins.__name__}.{module}" for module in set(builtins.NAMES.values()))
    assert heavy_imports([sys.executable, "-c", f"import {modules}"]) <= {
        "dataclasses",
        "_ssl",
    }  # the DMI checks; asyncio


def test_its_children_have_ended_when_it_ends(tmp_path):
    """Only then is their CPU time counted as its own."""
    adopt_run_and_wait = """
import os, subprocess, sys
from nodevet.runtime.process_tree import adopt_orphans
adopt_orphans()
subprocess.run(sys.argv[1:], check=True)
os.wait()
"""
    argv = sys.executable, "-c", adopt_run_and_wait, *command(tmp_path, "MARK_OFFLINE=0")
    assert "ChildProcessError" in subprocess.run(argv, capture_output=True, text=True).stderr
