"""Injects faults into a real Slurm cluster under a stream of jobs, and judges what nodevet made of them."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from peers.sandbox import OWN_PROCESSES

from campaign import SABOTAGE
from campaign.report import report
from campaign.run import run

INSIDE = "CAMPAIGN_INSIDE"

parser = argparse.ArgumentParser("python -m campaign", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--minutes", type=float, default=0, help="how long to go on; without it, the short form")
parser.add_argument("--nodes", type=int, choices=range(1, 5), default=4, help="of the short form")
parser.add_argument("--sabotage", choices=SABOTAGE, help="break the agents' policy on purpose")
parser.add_argument("--out", type=Path, help="the folder for the evidence; by default a new temporary one")
parser.add_argument("--judge", type=Path, metavar="FOLDER", help="only judge an earlier run again")
options = parser.parse_args()

if not (folder := options.judge):
    if os.geteuid() or not all(map(shutil.which, ("scontrol", "bindfs", "cc"))):
        parser.error("it needs root, Slurm, bindfs and a C compiler; run tests/peers/install --system")
    if INSIDE not in os.environ:  # no mount or process outlives the run, and none has a network
        own = "setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--net", *OWN_PROCESSES
        os.execvpe(own[0], [*own, sys.executable, "-m", "campaign", *sys.argv[1:]], {**os.environ, INSIDE: "1"})
    os.umask(0o022)  # root refuses scripts that others can write
    (folder := options.out or Path(tempfile.mkdtemp(prefix="campaign"))).mkdir(parents=True, exist_ok=True)
    run(folder, options.seed, options.minutes, options.nodes, options.sabotage)
sys.exit(not report(folder))
