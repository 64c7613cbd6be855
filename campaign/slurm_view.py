"""What Slurm shows of the nodes. One `sinfo` serves all who are asking, as there is one for each node all the time."""

import itertools
import subprocess
import threading
import time
from typing import NamedTuple

PAUSE = 0.25  # seconds from one `sinfo` to the next

SINFO = "sinfo", "-h", "-N", "-O", "NodeList:|,StateComplete:|,Features:"


class Shown(NamedTuple):
    flags: set[str]
    features: str


class SlurmView:
    def __init__(self, cluster):
        self._cluster = cluster
        self._lock = threading.Lock()
        self._began = 0.0
        self._nodes = {}

    def _enter(self):
        """The way into the sandbox, without the /proc of its own that an agent needs."""
        return itertools.takewhile(lambda word: word != "unshare", self._cluster.prefix)

    def of(self, name):
        """From an `sinfo` that began after this call did."""
        asked = time.monotonic()
        with self._lock:
            if self._began < asked:
                time.sleep(max(0, self._began + PAUSE - time.monotonic()))
                began = time.monotonic()
                lines = subprocess.check_output([*self._enter(), *SINFO], text=True, timeout=60).split()
                rows = (line.replace("(null)", "").split("|") for line in lines)
                self._nodes = {node: Shown(set(state.split("+")), features) for node, state, features in rows}
                self._began = began
            return self._nodes[name]
