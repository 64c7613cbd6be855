"""Reads a run's folder: the injector's record, what the jobs wrote, and Slurm's own logs."""

import math
import re
from datetime import datetime
from types import SimpleNamespace as Row

from campaign import record

_LINE = re.compile(r"\[(\S+)\] (.*)")
_PATTERNS = {
    "reason": r"(?:update_node: node|drain_nodes: node) (?P<node>n\d+) reason set to: (?!none$)(?P<text>.*)",
    "drained": r"(?:update_node|drain_nodes): node (?P<node>n\d+) state set to (?P<text>DRAIN|DOWN|FAIL)",
    "resumed": r"update_node: node (?P<node>n\d+) state set to (?P<text>IDLE|ALLOC|MIX|COMPLETING)",
    "allocated": r"(?:Allocate|Started) JobId=(?P<text>\d+) (?:NodeList=|in main on )(?P<node>n\d+)",
}


class Evidence:
    def __init__(self, folder):
        self.folder, self._record = folder, record.read(folder / "record.jsonl")
        (self.run,) = self.noted("began")
        self._slurm = [row for row in self._slurm_log() if row.time >= self.run.time]
        self.runs = [Row(time=float(t), node=n, job=j, what=w) for t, n, j, w in self._table("runs")]
        self.tests = [Row(time=float(t), until=float(u), node=n) for t, u, n in self._table("tests")]
        self.disruptions = [Row(time=float(t), node=n, what=w) for t, n, w in self._table("disruptions")]
        self.disruptions += [Row(time=row.asked, node=row.node, what="reboot") for row in self.noted("going-down")]
        accounts = (dict(word.partition("=")[::2] for word in words) for words in self._table("jobcomp"))
        self.accounts = {account["JobId"]: account for account in accounts}  # the last of each job
        self.faults = [self._fault(row) for row in self.noted("broken")]

    def noted(self, what, node=None):
        return [row for row in self._record if row.what == what and node in (None, row.node)]

    def slurm(self, what, node=None, since=0, until=math.inf):
        rows = (row for row in self._slurm if row.what == what and node in (None, row.node))
        return [row for row in rows if since < row.time < until]

    def next(self, what, after):
        """When that was next noted of the same node."""
        return next((row.time for row in self.noted(what, after.node) if row.time > after.time), math.inf)

    def spans(self, first, last, node=None):
        return [Row(node=row.node, since=row.time, until=self.next(last, row)) for row in self.noted(first, node)]

    def placed(self, run):
        """When Slurm put that job on that node, up to then."""
        return [row.time for row in self.slurm("allocated", run.node, until=run.time) if row.text == run.job]

    def had_no_prolog(self, run):
        """Slurm now and then runs none for a job that is requeued onto the node that it has just left."""
        prologs = (each.time for each in self.runs if (each.what, each.job) == ("prolog", run.job))
        return len(placed := self.placed(run)) > 1 and not any(placed[-1] - 0.001 < at < run.time for at in prologs)

    def when(self, row):
        return f"{row.node} at {row.time - self.run.time:.2f}s"

    def _fault(self, row):
        injected = next(each for each in self.noted("injected") if getattr(each, "serial", 0) == row.serial)
        times = {"injected": injected.time, "mended": self.next("mended", row), "back": self.next("back", row)}
        return Row(**vars(row), kind=injected.kind, **times)

    def _table(self, name):
        return [line.split() for line in (self.folder / name).read_text().splitlines()]

    def _slurm_log(self):
        for line in filter(None, map(_LINE.match, (self.folder / "slurmctld.log").read_text().splitlines())):
            for what, pattern in _PATTERNS.items():
                if match := re.search(pattern, line[2]):
                    yield Row(time=datetime.fromisoformat(line[1]).timestamp(), what=what, **match.groupdict())
