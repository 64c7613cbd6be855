"""Finds what the nodes of an incident have in common, where that sets them apart from the other nodes."""

import re
from collections.abc import Collection, Mapping, Sequence

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.hub.records import NodeRecord
from nodevet.model import Fault, Subject

MOST_USUAL = 0.5  # the share of the other nodes that may have it too
BY_CHANCE = 0.05  # the chance that so many nodes, picked at random, would all have it
# The faults that a GPU's driver reports or can cause. A script's code says nothing, whatever its subject.
_OF_THE_DRIVER = re.compile(
    r"(s?xid|gpu|amdgpu|driver|nvlink|nvswitch|fabric|ecc|ras|remap|dcgm|cuda|nccl)-.+|reset-required|recovery-action"
)
_OF_A_GPU_TEST = ("wrong-answer", "hung", "outlier", "device-error")


def find_in_common(
    cause: str,
    faults: Sequence[Fault],
    names: Collection[str],
    nodes: Mapping[str, NodeRecord],
    last_cliques: Mapping[str, str],
) -> tuple[str, ...]:
    """`faults` are those of the `names` with this cause. `last_cliques` serves for nodes that have lost the label."""
    things = [f.subject.replace(":", " ", 1) for f in faults[:1] if ":" in f.subject and f.subject in cause]
    cliques = {name: node.labels.get(CLIQUE) or last_cliques.get(name, "") for name, node in nodes.items()}
    if clique := _find_telling(cliques, names):
        things.append(f"NVLink clique {clique}")
    if faults and all(map(_may_be_the_drivers, faults)):
        drivers = {name: node.labels.get(DRIVER, "") for name, node in nodes.items()}
        if driver := _find_telling(drivers, names):
            things.append(f"driver {driver}")
    return tuple(things)


def _may_be_the_drivers(fault: Fault) -> bool:
    of_a_test = fault.code in _OF_A_GPU_TEST and Subject.is_gpu(fault.subject)
    return of_a_test or bool(_OF_THE_DRIVER.fullmatch(fault.code))


def _find_telling(values: Mapping[str, str], names: Collection[str]) -> str | None:
    """The value that all these nodes have, if few of the others do. Nodes with no value don't count."""
    affected, theirs = set(names), {values[name] for name in names}
    others = [value for name, value in values.items() if value and name not in affected]
    if len(affected) < 2 or len(theirs) != 1 or not others or not (value := theirs.pop()):
        return None
    usual = others.count(value) / len(others)
    return value if usual <= MOST_USUAL and usual ** len(affected) < BY_CHANCE else None
