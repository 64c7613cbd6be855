"""The node's labels, spelled as NVIDIA's GPU Feature Discovery spells them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from nodevet.host.gpu_inventory import MigStrategy
from nodevet.host.nvml.readings import GpuReading, MigReading, NvmlPoll

FAMILIES = (  # each from this compute capability on
    *(((1, 0), "tesla"), ((2, 0), "fermi"), ((3, 0), "kepler"), ((4, 0), "undefined"), ((5, 0), "maxwell")),
    *(((6, 0), "pascal"), ((7, 0), "volta"), ((7, 5), "turing"), ((8, 0), "ampere"), ((8, 9), "ada-lovelace")),
    *(((9, 0), "hopper"), ((10, 0), "blackwell"), ((11, 0), "undefined"), ((12, 0), "blackwell")),
    *(((13, 0), "rubin"), ((14, 0), "undefined")),
)
MIG_ATTRIBUTES = {
    "memory": "memorySizeMB",
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}

Raw = dict[str, object]


def of_driver(poll: NvmlPoll) -> dict[str, str]:
    labels: Raw = {}
    if poll.driver:
        major, minor, revision, *_ = *poll.driver.split("."), "", ""
        labels |= _under("cuda.driver-version", major=major, minor=minor, revision=revision, full=poll.driver)
        labels |= _under("cuda.driver", major=major, minor=minor, rev=revision)
    if poll.cuda:
        version = {"major": poll.cuda // 1000, "minor": poll.cuda % 1000 // 10}
        labels |= _under("cuda.runtime-version", **version, full="{major}.{minor}".format(**version))
        labels |= _under("cuda.runtime", **version)
    return _as_labels(labels)


def of_gpus(gpus: Sequence[GpuReading], unreadable: int, strategy: MigStrategy) -> dict[str, str]:
    """The labels of the GPUs. Among mixed models they describe the commonest, and count the `unreadable` with it."""
    counts = Counter(gpu.product for gpu in gpus)
    gpu = max(gpus, key=lambda gpu: (counts[gpu.product], gpu.memory, gpu.product))
    labels: Raw = {"gpu.count": counts[gpu.product] + unreadable, "mig.capable": any(g.mig is not None for g in gpus)}
    if gpu.product:
        labels["gpu.product"] = gpu.product
    if gpu.memory:
        labels["gpu.memory"] = gpu.memory >> 20
    if gpu.capability[0]:
        labels["gpu.family"] = [family for first, family in FAMILIES if first <= gpu.capability][-1]
        labels |= _under("gpu.compute", major=gpu.capability[0], minor=gpu.capability[1])
    if strategy is not MigStrategy.NONE:
        labels |= {"mig.strategy": strategy, **_mig(gpus, strategy)}
    return _as_labels(labels)


def of_fabric(clique: str, domain: str) -> dict[str, str]:
    if not clique:
        return {}
    cluster, _, number = clique.partition(".")
    labels = _under("gpu", clique=clique, clusteruuid=cluster, cliqueid=number)
    return _as_labels(labels | ({"gpu.imex-domain": f"{domain}.{number}"} if domain else {}))


def _mig(gpus: Sequence[GpuReading], strategy: MigStrategy) -> Raw:
    profiles: dict[str, Raw] = {}
    counts = Counter(profile(part) for gpu in gpus for part in gpu.slices)
    for gpu in gpus:
        for part in gpu.slices:
            name = profile(part)
            sizes = {label: part.attributes[key] for label, key in MIG_ATTRIBUTES.items() if key in part.attributes}
            profiles[name] = {"product": f"{gpu.product} MIG {name}", "count": counts[name], **sizes}
    labels: Raw = {}
    if strategy is MigStrategy.MIXED:
        for name, values in profiles.items():
            labels |= _under(f"mig-{name}", **values)
    elif len(profiles) == 1 and all(gpu.slices for gpu in gpus):
        labels = _under("gpu", **profiles.popitem()[1])
    elif divided := next((gpu for gpu in gpus if gpu.mig), None):
        labels = _under("gpu", product=f"{divided.product} MIG INVALID", count=0, memory=0)
    return labels


def profile(part: MigReading) -> str:
    """The name of a MIG device's profile, such as `1g.10gb`."""
    if named := re.search(r"(?:\d+c\.)?\d+g\.\d+gb[a-z+.-]*$", part.name):
        return named[0].replace("+", ".")
    whole, own, memory = (part.attributes.get(MIG_ATTRIBUTES[key], 0) for key in ("slices.gi", "slices.ci", "memory"))
    return f"{'' if own == whole else f'{own}c.'}{whole}g.{-(-memory // 1024)}gb"


def _under(prefix: str, **values: object) -> Raw:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _as_labels(labels: Mapping[str, object]) -> dict[str, str]:
    """Spells values as GPU Feature Discovery does, and also cuts them to what Kubernetes accepts."""
    spelled = {}
    for name, value in labels.items():
        words = re.sub(r"[^A-Za-z0-9_. -]", "", str(value).lower() if isinstance(value, bool) else str(value)).split()
        spelled[f"nvidia.com/{name}"] = "-".join(words)[:63].strip("-_.")
    return spelled
