"""The GPU model and the NVLink clique as node features. Ours are told from the site's by their prefix."""

from collections.abc import Mapping

from nodevet.schedulers.slurm.state import SlurmNode

_PREFIXES = {"nvidia.com/gpu.product": "nodevet_gpu_", "nvidia.com/gpu.clique": "nodevet_clique_"}


def of_labels(labels: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(prefix + labels[label] for label, prefix in _PREFIXES.items() if labels.get(label))


def changes(node: SlurmNode, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """The arguments of `scontrol update` that make our features the `wanted` ones; none if they are already."""
    available, active = (
        [*(name for name in names if not name.startswith(tuple(_PREFIXES.values()))), *wanted]
        for names in (node.available, node.active)
    )
    if (set(available), set(active)) == (set(node.available), set(node.active)):
        return ()
    return f"availablefeatures={','.join(available)}", f"activefeatures={','.join(active)}"
