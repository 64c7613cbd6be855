"""Reads a run's folder: the injector's record, what the jobs and the scripts wrote, and Slurm's own logs."""

import collections
import math
import re
from datetime import datetime
from types import SimpleNamespace as Row

from ClusterShell.NodeSet import NodeSet

from campaign import record

_LINE = re.compile(r"\[(\S+)\] (.*)")
_PATTERNS = {
    "reason": r"(?:update_node: node|drain_nodes: node) (?P<node>n\d+) reason set to: (?!none$)(?P<text>.*)",
    "drained": r"(?:update_node|drain_nodes): node (?P<node>n\d+) state set to (?P<text>DRAIN|DOWN|FAIL)",
    "resumed": r"update_node: node (?P<node>n\d+) state set to (?P<text>IDLE|ALLOC|MIX|COMPLETING)",
    "allocated": r"(?:Allocate|Started) JobId=(?P<text>\d+) (?:NodeList=|in main on )(?P<node>n\S+)",
}


def _index(rows):
    """By what and node, and by what alone."""
    index = collections.defaultdict(list)
    for row in rows:
        index[row.what, row.node].append(row)
        index[row.what, None].append(row)
    return index


class Evidence:
    def __init__(self, folder):
        self.folder, self._record = folder, _index(record.read(folder / "record.jsonl"))
        (self.run,) = self.noted("began")
        self.names = [f"n{number + 1}" for number in range(self.run.nodes)]
        self._slurm = _index(row for row in self._slurm_log() if row.time >= self.run.time)
        self.runs = [Row(time=float(t), node=n, job=j, what=w) for t, n, j, w in self._table("runs")]
        self._lines = _index(self.runs)
        last = {(t, n): (u, w) for t, u, n, w in self._table("tests")}
        self.tests = [
            Row(time=float(t), until=float(u), node=n, passed=w == "passed") for (t, n), (u, w) in last.items()
        ]
        self.refusals = [Row(time=float(t), until=float(u), node=n, job=j) for t, n, j, u in self._table("refusals")]
        self.disruptions = [Row(time=float(t), node=n, what=w) for t, n, w in self._table("disruptions")]
        self.disruptions += [Row(time=row.asked, node=row.node, what="reboot") for row in self.noted("going-down")]
        accounts = (dict(word.partition("=")[::2] for word in words) for words in self._table("jobcomp"))
        self.accounts = {account["JobId"]: account for account in accounts}  # the last of each job
        mended = {row.serial: row.time for row in self.noted("mended")}
        self.faults = [
            Row(**vars(row), mended=mended.get(row.serial, math.inf), back=self.next("back", row))
            for row in self.noted("broken")
        ]
        together = collections.defaultdict(list)
        for fault in self.faults:
            together[fault.outage].append(fault)
        self.outages = [self._outage(faults) for faults in together.values()]

    def noted(self, what, node=None):
        return self._record[what, node]

    def lines(self, what, node=None):
        """What the jobs and the Prolog wrote."""
        return self._lines[what, node]

    def slurm(self, what, node=None, since=0, until=math.inf):
        return [row for row in self._slurm[what, node] if since < row.time < until]

    def is_drained(self, node, time):
        """By Slurm's log."""
        drain, resume = (self.slurm(what, node, until=time)[-1:] for what in ("reason", "resumed"))
        return bool(drain) and not (resume and resume[0].time >= drain[0].time)

    def next(self, what, after):
        """When that was next noted of the same node."""
        return next((row.time for row in self.noted(what, after.node) if row.time > after.time), math.inf)

    def spans(self, first, last, node=None):
        return [Row(**vars(row), since=row.time, until=self.next(last, row)) for row in self.noted(first, node)]

    def placed(self, run):
        """When Slurm put that job on that node, up to then."""
        return [row.time for row in self.slurm("allocated", run.node, until=run.time) if row.text == run.job]

    def had_no_prolog(self, run):
        """Slurm now and then runs none for a job that is requeued onto the node that it has just left."""
        prologs = (each.time for each in self.lines("prolog", run.node) if each.job == run.job)
        return len(placed := self.placed(run)) > 1 and not any(placed[-1] - 0.001 < at < run.time for at in prologs)

    def when(self, row):
        return f"{row.node or 'all nodes'} at {row.time - self.run.time:.2f}s"

    def _outage(self, faults):
        """Faults that were open together. In its `lifts`, an operator had let the node go into service."""
        first, mended = faults[0], max(fault.mended for fault in faults)
        lifts = self.spans("lifting", "restored", first.node)
        return Row(
            faults=faults,
            node=first.node,
            kind=" and ".join(fault.kind for fault in faults),
            reason="|".join(fault.reason for fault in faults),
            injected=first.injected,
            time=first.time,
            mended=mended,
            back=first.back,
            lifts=[lift for lift in lifts if lift.until > first.time and lift.since < mended],
        )

    def _table(self, name):
        return [line.split() for line in (self.folder / name).read_text().splitlines()]

    def _slurm_log(self):
        for line in filter(None, map(_LINE.match, (self.folder / "slurmctld.log").read_text().splitlines())):
            for what, pattern in _PATTERNS.items():
                if match := re.search(pattern, line[2]):
                    time = datetime.fromisoformat(line[1]).timestamp()
                    yield from (Row(time=time, what=what, node=n, text=match["text"]) for n in NodeSet(match["node"]))
