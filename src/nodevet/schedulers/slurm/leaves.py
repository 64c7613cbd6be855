"""Asks Slurm which leaf switch each node hangs on."""

import contextlib
from collections.abc import Collection

from nodevet.schedulers.slurm.own_job import node_names, run_client
from nodevet.schedulers.slurm.state import SlurmError


def find_leaves(nodes: Collection[str]) -> dict[str, str]:
    """Empty if Slurm has no topology. Two nodes need none."""
    with contextlib.suppress(SlurmError):
        return parse_leaves(run_client("scontrol", "show", "topology"), nodes) if len(nodes) > 2 else {}
    return {}


def parse_leaves(text: str, nodes: Collection[str]) -> dict[str, str]:
    """Reads `scontrol show topology`. A block counts as a leaf, and a node on several leaves has the first."""
    leaves: dict[str, str] = {}
    wanted = set(nodes)
    for line in text.splitlines():
        row = {key: value for key, _, value in (word.partition("=") for word in line.split())}
        if name := row.get("SwitchName") if row.get("Level") == "0" else row.get("BlockName"):
            for node in wanted.intersection(node_names(row.get("Nodes", ""))):
                leaves.setdefault(node, name)
    return leaves
