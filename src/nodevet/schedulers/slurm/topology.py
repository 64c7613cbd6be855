"""Makes Slurm's topology.conf from the NVLink cliques."""

import re
import subprocess
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nodevet.api.insights import Cliques
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.schedulers.slurm.state import find_release

Release = tuple[int, int]
Members = Mapping[str, set[str]]  # by clique
# slurmctld won't start with a block of another size (23.11), or with one below the base size (24.05 and 24.11).
EQUAL_BLOCKS, SMALL_BLOCKS = (23, 11), (25, 5)
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]")


class TopologyFile(NamedTuple):
    """The text of topology.conf, and what its reader must be told."""

    text: str
    warnings: list[str]


def write_tree(cliques: Cliques, only: Collection[str] | None = None) -> TopologyFile:
    """A switch for each clique. With `only`, it has just those nodes, and any unknown to the hub is in no clique."""
    groups, loose = _members(cliques, only)
    lines = []
    for number, (name, members) in enumerate(groups.items(), 1):
        lines += [f"# clique {_UNSAFE.sub('?', name)}", f"SwitchName=nvl{number} Nodes={_host_list(members)}"]
    lines += [f"SwitchName=rest Nodes={_host_list(loose)}"] if loose else []
    leaves = _host_list([f"nvl{number}" for number in range(1, len(groups) + 1)] + ["rest"] * bool(loose))
    lines.append(f"SwitchName=root Switches={leaves}")  # or no job could span two cliques
    return TopologyFile(_text("tree", lines), [])


def write_blocks(
    cliques: Cliques, only: Collection[str] | None = None, release: Release | None = None, size: int | None = None
) -> TopologyFile:
    """A block for each clique that this release accepts. If that is unknown, the file suits 24.05 and all later."""
    groups, loose = _members(cliques, only)
    size = size or _rack_size([len(members) for members in groups.values()])
    takes_small, takes_large = bool(release and release >= SMALL_BLOCKS), release != EQUAL_BLOCKS
    lines, warnings = [], []
    for number, (name, members) in enumerate(groups.items(), 1):
        lines.append(f"# clique {_UNSAFE.sub('?', name)}")
        if len(members) == size or (takes_small if len(members) < size else takes_large):
            lines.append(f"BlockName=nvl{number} Nodes={_host_list(members)}")
        else:
            problem = f"{len(members)} of {size} nodes, so in no block: {_host_list(members)}"
            lines.append(f"# {problem}")
            warnings.append(f"a clique has {problem}; they get jobs only in a partition without blocks")
    if len(warnings) == len(groups):
        raise BadInput(f"no clique has {size} nodes; the largest has {max(map(len, groups.values()))}")
    lines.append("BlockLevels=0" if release == EQUAL_BLOCKS else f"BlockSizes={size}")
    lines += [f"# in no clique, so in no block: {_host_list(loose)}"] if loose else []
    return TopologyFile(_text("block", lines), warnings)


def parse_release(text: str) -> Release:
    """Reads a release, as in `24.11` or `slurm 24.11.5`."""
    if not (found := find_release(text)):
        raise BadInput(f"{one_line(text, 80)!r} is not a release of Slurm, such as 24.11")
    return found


def find_installed_release() -> Release | None:
    try:
        done = subprocess.run(["sinfo", "--version"], capture_output=True, text=True, errors="replace", timeout=10)
        return find_release(done.stdout)
    except (OSError, subprocess.TimeoutExpired):
        return None


def _rack_size(sizes: list[int]) -> int:
    """The size of clique that most nodes are in; in a tie, the larger. Nodes that stand alone are no racks."""
    counts = Counter(sizes)
    return max(counts, key=lambda size: (size > 1, size * counts[size], size))


def _members(cliques: Cliques, only: Collection[str] | None) -> tuple[Members, set[str]]:
    """The nodes of each clique, and those in none."""
    groups = {clique.name: set(hosts.expand(clique.hosts)) for clique in cliques.cliques}
    wanted = set(hosts.expand(cliques.unattached)).union(*groups.values()) if only is None else set(only)
    groups = {name: members & wanted for name, members in groups.items() if members & wanted}
    if not groups:
        raise BadInput("none of the nodes is in an NVLink clique; `nodevet labels` shows a node's")
    return groups, wanted.difference(*groups.values())


def _text(plugin: str, lines: list[str]) -> str:
    head = f"# Written by `nodevet slurm topology`, for TopologyPlugin=topology/{plugin}"
    return "".join(f"{line}\n" for line in (head, *lines))


def _host_list(names: Collection[str]) -> str:
    for name in filter(_UNSAFE.search, names):
        raise BadInput(f"{one_line(name, 80)!r} cannot be the name of a node in Slurm")
    # Slurm takes a range only at the end of a name.
    folded = hosts.fold(name for name in names if name[-1].isdigit())
    return ",".join(filter(None, [folded, *sorted(name for name in names if not name[-1].isdigit())]))
