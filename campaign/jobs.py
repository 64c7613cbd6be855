"""A stream of jobs. Each writes down where and when it began. A guarded one fails if its node is broken as it ends.

One in four has no guard, so that only the drain and the Prolog keep it off a bad node. It can't be hurt there.
"""

import time

from agents import NODEVET

from campaign.site import program

BODY = """#!/bin/sh
echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID began" >>runs
sleep "$1"
[ ! -e "$SLURMD_NODENAME/broken" ] || [ "$3" ] ||
    { echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID hit" >>runs; exit 1; }
echo "$(date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID ended" >>runs
exit "$2"
"""


class Jobs:
    def __init__(self, site, dice):
        self._site, self._cluster, self._dice = site, site.cluster, dice
        self._body = body = program(site.cluster.folder / "job", BODY)
        here = f"{site.cluster.folder}/$SLURMD_NODENAME"
        clock = f"env LD_PRELOAD={site.shim} CAMPAIGN_CLOCK={here}/clock"  # the guard shares its node's
        # Nodes fail here every few seconds, so the usual cap of three requeues would soon be met.
        guard = f"exec {clock} {NODEVET[0]} run --endpoint {here}/agent.sock --max-requeues 1000"
        # Without the configuration a guard can't find the agent's store, as an ordinary user's can't read it.
        self._commands = f"{guard} --config {here}/nodevet.toml -- {body}", f"{guard} -- {body}"

    def submit(self, status=0):
        words = "--parsable", "-D", self._cluster.folder, "--open-mode=append", "-o", "output"
        given, guarded = f"{self._dice.uniform(0.5, 4):.1f} {status}", status or self._dice.random() < 0.75
        script = f"{self._dice.choice(self._commands)} {given}" if guarded else f"exec {self._body} {given} sturdy"
        job = self._cluster.run("sbatch", *words, "--wrap", script).strip()
        self._site.record.add("submitted", job=job, status=status)

    def queue(self):
        """The reason of each unfinished job."""
        return self._cluster.run("squeue", "-h", "-o", "%r").splitlines()

    def feed(self, stop):
        size = len(self._site.rigs)
        while not stop.is_set():
            queue = self.queue()
            if len(queue) - queue.count("BeginTime") < 2 * size:  # a requeued job must wait a while
                self.submit()
            time.sleep(0.7)
