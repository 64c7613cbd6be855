"""A stream of jobs. Each writes down where and when it began. A guarded one fails if its node is broken as it ends.

One in four has no guard, so that only the drain and the Prolog keep it off a bad node. It can't be hurt there.
Some have a rank on each of two nodes, under one guard.
"""

import time

from agents import NODEVET

from campaign.node import program
from campaign.waiting import wait

BODY = """#!/bin/sh
echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID began" >>runs
: >"$SLURMD_NODENAME/began-$SLURM_JOB_ID"
sleep "$1"
[ ! -e "$SLURMD_NODENAME/broken" ] || [ "$3" ] ||
    { echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID hit" >>runs; exit 1; }
echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID ended" >>runs
exit "$2"
"""


class Jobs:
    def __init__(self, site, dice):
        self._site, self._cluster, self._dice = site, site.cluster, dice
        self._body = program(site.cluster.folder / "job", BODY)
        self._old = [rig.name for rig in site.rigs if rig.old]  # 0.1.0 guards only one node of a job
        self._has_pairs = site.setup.nodes - site.setup.old > 1

    def _guard(self, node):
        """The start of a batch script. `node` is how its paths name the node."""
        folder = self._cluster.folder
        clock = f"env LD_PRELOAD={self._site.shim} CAMPAIGN_NODES={folder}"  # the guard shares its node's
        # Without the configuration a guard can't find the agent's store, as an ordinary user's can't read it.
        config = self._dice.choice([f"--config {folder}/{node}/nodevet.toml", "", ""])
        # Nodes fail here every few seconds, so the usual cap of three requeues would soon be met.
        options = f"--endpoint {folder}/{node}/agent.sock --max-requeues 1000 {config}"
        return f". ./$SLURMD_NODENAME/guard.env; exec {clock} {NODEVET[0]} run {options}"

    def submit(self, *options, status=0, nodes=1, seconds=None):
        dice, body = self._dice, f"{self._body} {seconds or self._dice.uniform(0.5, 4):.1f} {status}"
        if nodes > 1:
            script = f"{self._guard('%n')} --silent-after 2m {dice.choice(['--kill-on-fault', ''])} -- srun {body}"
            options += (f"--nodes={nodes}", *([f"--exclude={','.join(self._old)}"] if self._old else ()))
        elif status or dice.random() < 0.75:
            script = f"{self._guard('$SLURMD_NODENAME')} -- {body}"
        else:
            script = f"exec {body} sturdy"
        words = "--parsable", "-D", self._cluster.folder, "--open-mode=append", "-o", "output"
        job = self._cluster.run("sbatch", *words, *options, "--wrap", script).strip()
        self._site.record.add("submitted", job=job, status=status, nodes=nodes)
        return job

    def start_on_two_nodes(self, rig):
        """Returns once a rank has begun on that node, which may be the job's first or its second."""
        job = self.submit_to(rig, seconds=3, nodes=2)
        wait((rig.folder / f"began-{job}").exists, "a job on two nodes to begin")

    def submit_to(self, rig, **options):
        """A job for that node, ahead of the queue."""
        return self.submit(f"--nodelist={rig.name}", "--nice=-10000", **options)

    def state(self, job):
        """Empty once it has ended."""
        return self._cluster.run("squeue", "-h", "-j", job, "-o", "%T").strip()

    def queue(self):
        """The reason of each unfinished job."""
        return self._cluster.run("squeue", "-h", "-o", "%r").splitlines()

    def feed(self, stop):
        size = len(self._site.rigs)
        while not stop.is_set():
            queue = self.queue()
            if len(queue) - queue.count("BeginTime") < 2 * size:  # a requeued job must wait a while
                wide = self._has_pairs and self._dice.random() < self._site.setup.two_nodes / 2
                self.submit(nodes=2 if wide else 1, status=3 if wide and self._dice.random() < 0.1 else 0)
            time.sleep(0.7)
