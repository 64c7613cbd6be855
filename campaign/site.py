"""The cluster under test: a real Slurm, a hub with its database, and an agent for each node."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu.standin import COMPILER, build
from hubs import Hub
from peers.slurm import Cluster

from campaign import releases
from campaign.node import CampaignNode, program
from campaign.rig import Rig
from campaign.slurm_view import SlurmView
from campaign.waiting import all_at_once, start
from nodevet.api.last_good import default_state_dir

PROLOG = """line="$(/bin/date +%s.%N) $SLURMD_NODENAME $SLURM_JOB_ID"
echo "$line prolog" >>{folder}/runs
trap '[ "$?" = 0 ] || {{ echo "$line $(/bin/date +%s.%N)" >>{folder}/refusals; exit 1; }}' EXIT
"""


class Site:
    def __init__(self, stack, record, setup):
        self.record, self.setup = record, setup
        self.cluster = cluster = Cluster(stack, 0)
        cluster.nodes = [CampaignNode(cluster, f"n{number + 1}") for number in range(setup.nodes)]
        self.view = SlurmView(cluster)
        if default_state_dir().is_dir():  # each agent leaves a link there
            subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "-o", "mode=700", "tmpfs", default_state_dir()])
        self.library, self.shim = build(cluster.folder), cluster.folder / "clock.so"
        source = Path(__file__).with_name("clock.c")
        subprocess.run([COMPILER, "-shared", "-fPIC", "-o", self.shim, source, "-ldl"], check=True)
        new = releases.current(setup.sabotage)
        old = releases.unpack_old(cluster.folder / "old") if setup.old else None
        self._start_hub(stack, new)
        each = [new] * (setup.nodes - setup.old) + [old] * setup.old
        self.rigs = [Rig(self, node, release, stack) for node, release in zip(cluster.nodes, each, strict=True)]
        self._start_slurm()

    def _start_hub(self, stack, release):
        setup, url = self.setup, ""
        if setup.database == "postgres":
            from peers.postgres import Postgres

            self.postgres, self._postgres_parent = stack.enter_context(Postgres()), ThreadPoolExecutor(1)
            url = self.postgres.new_database()
        (folder := self.cluster.folder / "hub").mkdir()
        self.hub, self.hub_lock = Hub(folder, url), threading.Lock()
        self.hub.env = release.environment("hub")
        limits = {"at_once": setup.at_once, "per_hour": 100_000, "tests_at_once": setup.nodes, "max_out": setup.max_out}
        # Only a fault on every node is an incident, so that none comes about by chance.
        start(self.hub, silent_after=setup.silent_after, history_for="2m", incident_nodes=max(2, setup.nodes), **limits)
        # Before its folder is removed, as a hub writes a deleted database anew.
        stack.callback(self.hub.stop, signal.SIGKILL)

    def start_postgres(self):
        """From a thread that lasts, since the server dies with the thread that started it."""
        self._postgres_parent.submit(self.postgres.start).result()

    def _start_slurm(self):
        folder = self.cluster.folder
        lines = ["JobCompType=jobcomp/filetxt", f"JobCompLoc={folder}/jobcomp"]
        # A node that is resumed from `down` counts as not responding until a ping, at a third of SlurmdTimeout.
        # `slurmd -b` claims an uptime of 0, so by rounding its next registration can look like another reboot, which
        # takes the node down unless ReturnToService is 2.
        lines += ["ResumeTimeout=600", "SlurmdTimeout=90", "ReturnToService=2"]
        lines += ["RequeueExit=75"] if self.setup.old else []  # the Epilog of 0.1.0 requeues nothing
        self.cluster.boot(self.setup.nodes, *lines)
        for hook in (folder / "hooks").iterdir():
            first, rest = hook.read_text().split("\n", 1)
            noted = PROLOG.format(folder=folder) if hook.name.endswith("prolog") else ""
            program(hook, f'{first}\n{noted}. "{folder}/$SLURMD_NODENAME/hook.env"\n{rest}')
        all_at_once(start, self.cluster.nodes)
        all_at_once(Rig.has_looked, self.rigs)  # a drain for `starting` may still be on its way
        for rig in self.rigs:
            rig.await_service()

    def note_all(self, what):
        for rig in self.rigs:
            rig.note(what)
