"""Keeps a requeued job off the nodes that its guard accused, where Slurm would still use them. It needs no root.

Slurm lets a job's `ExcNodeList` change only while the job is pending. So the guard notes the nodes in the job's
comment, and whoever requeues the job excludes them: our Epilog, or the guard itself.
"""

import re
import signal
from collections.abc import Collection
from typing import NamedTuple

from nodevet.config.hosts import fold
from nodevet.schedulers.slurm.own_job import node_names, own_id, run_client
from nodevet.schedulers.slurm.requeues import AVOID_NOTE, AVOID_PREFIX


class BatchJob(NamedTuple):
    """A batch job that Slurm can requeue."""

    id: str
    size: int
    partition: str
    required: list[str]
    excluded: list[str]
    features: set[str]
    comment: str

    @property
    def noted(self) -> list[str]:
        """The nodes that an earlier run wanted to avoid."""
        found = AVOID_NOTE.search(self.comment)
        return node_names(found[1]) if found else []


def find_own_job() -> BatchJob | None:
    """The job that we run in, if it can be requeued."""
    job = own_id()
    fields = "BatchFlag:\t,Requeue:\t,NumNodes:\t,Partition:\t,ReqNodes:\t,Feature:\t,Comment:"
    row = run_client("squeue", "-h", "-a", "-j", job, "-O", fields).removesuffix("\n").split("\t", 6)
    if len(row) < 7 or "0" in row[:2] or not row[2].isdecimal():
        return None
    partition, required, features, comment = (text.removeprefix("(null)") for text in row[3:])
    excluded = run_client("squeue", "-h", "-a", "-j", job, "-o", "%x").strip()
    wanted = set(re.findall(r"[\w.-]+", features))
    return BatchJob(job, int(row[2]), partition, node_names(required), node_names(excluded), wanted, comment)


def choose(job: BatchJob, accused: Collection[str]) -> list[str]:
    """The accused nodes that are worth excluding, if enough others are like them. The job must not wait for ever."""
    nodes: dict[str, tuple[str, set[str], str]] = {}
    fields = "NodeList:|,Gres:|,Features:|,StateComplete:"
    for line in run_client("sinfo", "-h", "-N", "-p", job.partition, "-O", fields).splitlines():
        if len(row := line.split("|")) == 4:
            nodes[row[0]] = row[1], set(row[2].split(",")) & job.features, row[3]
    # Slurm keeps the job off a node that is out, and may use it again once it is mended.
    chosen = [
        n for n in accused if n in nodes and n not in job.required and not re.search("drain|down|fail", nodes[n][2])
    ]
    kinds, banned = [nodes[name][:2] for name in chosen], {*job.excluded, *chosen}
    spare = [name for name, node in nodes.items() if node[:2] in kinds and name not in banned]
    return chosen if len(spare) >= job.size else []


def note(job: BatchJob, nodes: Collection[str]) -> None:
    """Puts the job's next `ExcNodeList` into its comment, after what the user has there. No nodes remove the note."""
    ours = f" {AVOID_PREFIX}{fold({*job.excluded, *nodes})}" if nodes else ""
    run_client("scontrol", "update", f"jobid={job.id}", f"comment={(AVOID_NOTE.sub('', job.comment) + ours).strip()}")


def requeue(job: BatchJob, nodes: Collection[str]) -> None:
    """Requeues the job without these nodes. Slurm then ends it, and so us."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    exclusion = f"update jobid={job.id} excnodelist={fold({*job.excluded, *nodes})}\n" if nodes else ""
    # One process sends both, as there may be no time to start a second.
    run_client("scontrol", input=f"requeue {job.id}\n{exclusion}")
