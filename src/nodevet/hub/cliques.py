"""The fleet by NVLink clique."""

from collections import Counter
from collections.abc import Mapping

from nodevet.api.fleet import CLIQUE, DRIVER, GPU_COUNT
from nodevet.api.insights import Clique, Cliques
from nodevet.config.hosts import fold
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import RecordTable, Transaction, View
from nodevet.model import State

# By node, its latest clique. A node whose GPUs or fabric fail loses the label, but is still in its rack.
PLACES = RecordTable("places", str)
_COMPARED = {DRIVER: "driver", GPU_COUNT: "GPU count"}


def remember_cliques(tx: Transaction) -> None:
    for name, node in tx.changes.get(NODES, {}).items():
        if node and (clique := node.labels.get(CLIQUE)):
            tx[PLACES][name] = clique
        elif not node or node.verdict.state is State.HEALTHY:
            del tx[PLACES][name]


def clique_of(view: View, name: str) -> str:
    """Returns a node's clique, which is empty if it has none."""
    return view[NODES][name].labels.get(CLIQUE) or view[PLACES].get(name, "")


def list_cliques(view: View) -> Cliques:
    groups: dict[str, dict[str, NodeRecord]] = {}
    for name, node in view[NODES].items():
        groups.setdefault(clique_of(view, name), {})[name] = node
    unattached = fold(groups.pop("", ()))
    cliques = tuple(_clique(*group) for group in sorted(groups.items(), key=lambda group: min(group[1])))
    return Cliques(cliques=cliques, unattached=unattached)


def _clique(name: str, nodes: Mapping[str, NodeRecord]) -> Clique:
    usable = sum(node.usable for node in nodes.values())
    return Clique(name=name, hosts=fold(nodes), members=len(nodes), usable=usable, odd=_find_differences(nodes))


def _find_differences(nodes: Mapping[str, NodeRecord]) -> dict[str, str]:
    said: dict[str, list[str]] = {}
    for label, words in _COMPARED.items():
        values = {name: value for name, node in nodes.items() if (value := node.labels.get(label))}
        if len(counts := Counter(values.values()).most_common(2)) < 2:
            continue
        for name, value in values.items():
            # In a tie nobody can say which side is right, so both are named.
            other, count = counts[value == counts[0][0]]
            if count == counts[0][1]:
                peers = "1 peer has" if count == 1 else f"{count} peers have"
                said.setdefault(name, []).append(f"{words} {value}, but {peers} {other}")
    return {name: "; ".join(said[name]) for name in sorted(said)}
