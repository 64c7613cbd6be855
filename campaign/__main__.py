"""Injects faults into a real Slurm cluster under a stream of jobs, and judges what nodevet made of them."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from peers.sandbox import OWN_PROCESSES

from campaign import SABOTAGE, kinds, releases
from campaign.report import report
from campaign.run import run
from campaign.setup import Setup

INSIDE = "CAMPAIGN_INSIDE"

parser = argparse.ArgumentParser("python -m campaign", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--minutes", type=float, default=0, help="how long to go on; without it, the short form")
parser.add_argument("--nodes", type=int, help="how many; by default 8, and in the short form 4, which is its most")
parser.add_argument("--old", type=int, default=0, metavar="N", help="so many of the nodes run 0.1.0")
parser.add_argument("--database", choices=("sqlite", "postgres"), default="sqlite", help="the hub's")
parser.add_argument("--two-nodes", type=float, default=0.1, metavar="SHARE", help="of episodes under such a job")
parser.add_argument("--only", nargs="+", default=(), metavar="KIND", help="of a group, draw only the kinds named")
parser.add_argument("--sabotage", choices=SABOTAGE, help="break nodevet on purpose")
parser.add_argument("--out", type=Path, help="the folder for the evidence; by default a new temporary one")
parser.add_argument("--judge", type=Path, metavar="FOLDER", help="only judge an earlier run again")
options = parser.parse_args()

if not (folder := options.judge):
    nodes = options.nodes or (8 if options.minutes else 4)
    if not options.minutes and (options.old or options.only or nodes > 4):
        parser.error("--old, --only and more than 4 nodes need --minutes")
    if not 0 <= options.old < nodes:
        parser.error("at least one node must run this release")
    if unknown := sorted(set(options.only) - set(kinds.NAMES)):
        parser.error(f"no kind is named {unknown[0]}; there are {', '.join(kinds.NAMES)}")
    if os.geteuid() or not all(map(shutil.which, ("scontrol", "bindfs", "cc"))):
        parser.error("it needs root, Slurm, bindfs and a C compiler; run tests/peers/install --system")
    if options.old and not releases.has_old():
        parser.error(f"--old needs the commit {releases.OLD}, which a shallow clone lacks; run git fetch --unshallow")
    if INSIDE not in os.environ:  # no mount or process outlives the run, and none has a network
        own = "setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--net", *OWN_PROCESSES
        os.execvpe(own[0], [*own, sys.executable, "-m", "campaign", *sys.argv[1:]], {**os.environ, INSIDE: "1"})
    os.umask(0o022)  # root refuses scripts that others can write
    for number in (signal.SIGHUP, signal.SIGINT):  # under nohup these are ignored, which our children would inherit
        signal.signal(number, signal.SIG_DFL)
    (folder := options.out or Path(tempfile.mkdtemp(prefix="campaign"))).mkdir(parents=True, exist_ok=True)
    run(folder, Setup(**{name: getattr(options, name) for name in Setup._fields} | {"nodes": nodes}))
sys.exit(not report(folder))
