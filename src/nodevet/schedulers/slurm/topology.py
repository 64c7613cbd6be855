"""Makes Slurm's topology.conf from the NVLink cliques."""

import re
from collections.abc import Collection

from nodevet.api.insights import Cliques
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.model import one_line

_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]")


def write(cliques: Cliques, *, blocks: bool = False, only: Collection[str] | None = None) -> str:
    """The text of topology.conf. With `only`, it has just those nodes, and any unknown to the hub is in no clique."""
    groups = {clique.name: set(hosts.expand(clique.hosts)) for clique in cliques.cliques}
    wanted = set(hosts.expand(cliques.unattached)).union(*groups.values()) if only is None else set(only)
    groups = {name: members & wanted for name, members in groups.items() if members & wanted}
    if not groups:
        raise BadInput("none of the nodes is in an NVLink clique; `nodevet labels` shows a node's")
    loose = wanted.difference(*groups.values())
    lines = [f"# Written by `nodevet slurm topology`, for TopologyPlugin=topology/{'block' if blocks else 'tree'}"]
    for number, (name, members) in enumerate(groups.items(), 1):
        lines.append(f"# clique {_UNSAFE.sub('?', name)}")
        lines.append(f"{'Block' if blocks else 'Switch'}Name=nvl{number} Nodes={_host_list(members)}")
    if blocks:
        lines.append(f"BlockSizes={min(map(len, groups.values()))}")  # no block may be smaller
        lines += [f"# in no clique, so in no block: {_host_list(loose)}"] if loose else []
    else:
        lines += [f"SwitchName=rest Nodes={_host_list(loose)}"] if loose else []
        leaves = _host_list([f"nvl{number}" for number in range(1, len(groups) + 1)] + ["rest"] * bool(loose))
        lines.append(f"SwitchName=root Switches={leaves}")  # or no job could span two cliques
    return "".join(f"{line}\n" for line in lines)


def _host_list(names: Collection[str]) -> str:
    for name in filter(_UNSAFE.search, names):
        raise BadInput(f"{one_line(name, 80)!r} cannot be the name of a node in Slurm")
    # Slurm takes a range only at the end of a name.
    folded = hosts.fold(name for name in names if name[-1].isdigit())
    return ",".join(filter(None, [folded, *sorted(name for name in names if not name[-1].isdigit())]))
