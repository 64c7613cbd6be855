"""Says what each node is made of, and which nodes have the same hardware."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nodevet.api.fleet import DRIVER, GPU_COUNT
from nodevet.hub.records import NodeRecord
from nodevet.model import ClearsOn, Gpu, one_line
from nodevet.model.facts import CPU_MODEL, DEVICES, DRIVER_VERSION, GPU_ID, GPUS, SYSTEM_MODEL, VBIOS, name_odd_devices

NO_GPUS = "no GPUs"
_PRODUCT = "nvidia.com/gpu.product"
_GONE = ("gpu-missing", "gpu-lost")
_DRIVER_FAULTS = ("driver-error", "driver-hung", "driver-mismatch")
_MOST_CANDIDATES = 50  # kinds of hardware that a node which tells only part of its own is tried against


class HardwareKind(NamedTuple):
    """What makes nodes peers. It has no counts, so a node that lost a device stays among them. Empty is unknown."""

    gpu: str
    cpu: str
    system: str

    def may_be(self, other: "HardwareKind") -> bool:
        known_alike = all(ours in ("", theirs) for ours, theirs in zip(self, other, strict=True))
        return known_alike and (self.gpu == NO_GPUS) == (other.gpu == NO_GPUS)

    def __str__(self) -> str:
        return one_line(", ".join(filter(None, (self.gpu or "GPUs of unknown model", self.cpu, self.system))), 200)


class AlikeNodes(NamedTuple):
    """Nodes whose facts are all equal. A large fleet has few such sets, so the comparison goes through those."""

    facts: dict[str, str]
    names: list[str]


def group_peers(nodes: Mapping[str, NodeRecord]) -> dict[HardwareKind, list[AlikeNodes]]:
    sets: dict[object, tuple[HardwareKind, AlikeNodes]] = {}
    frozen: dict[int, object] = {}  # nodes share their equal facts, so few are frozen
    for name, node in nodes.items():
        if id(node.facts) not in frozen:
            frozen[id(node.facts)] = frozenset(node.facts.items())
        model, told = _read_verdict(node)
        # The name's stem helps to place a node that doesn't say what it is.
        key = model, *told.items(), frozen[id(node.facts)], _stem(name)
        if found := sets.get(key):
            found[1].names.append(name)
        else:
            facts = node.facts | told
            kind = HardwareKind(model, facts.pop(CPU_MODEL, ""), facts.pop(SYSTEM_MODEL, ""))
            sets[key] = kind, AlikeNodes(facts, [name])
    return _merge_unknown(_name_gpus(list(sets.values())))


def _read_verdict(node: NodeRecord) -> tuple[str, dict[str, str]]:
    """The node's model of GPU, and the facts in its verdict and labels. An agent of 0.1.0 tells no others."""
    verdict, labels = node.verdict, node.labels
    codes = {fault.code for fault in verdict.faults}
    known = [gpu for gpu in verdict.gpus if gpu.uuid or gpu.product]
    present = _present_gpus(node)
    # A driver that isn't loaded makes all GPUs missing. The agent's count from the bus then stands.
    driver_works = codes.isdisjoint(_DRIVER_FAULTS) and bool(present or not known)
    facts = {
        "nodevet version": node.version,
        # A label outlasts the driver that it came from.
        DRIVER_VERSION: labels.get(DRIVER, "") if driver_works else "",
        GPUS: str(len(present) or "") if known else labels.get(GPU_COUNT, ""),
        "GPU model": _list_distinct(gpu.product for gpu in present),
        VBIOS: _list_distinct(gpu.vbios for gpu in present),
    }
    products = [gpu.product for gpu in known if gpu.product]
    model = max(sorted(set(products)), key=products.count) if products else labels.get(_PRODUCT, "")
    has_gpus = verdict.gpus or facts[GPUS] or DRIVER in labels or GPU_ID in node.facts
    if not (model or has_gpus or codes.intersection(("gpu-count", *_DRIVER_FAULTS))):
        model = NO_GPUS
    return model, {name: value for name, value in facts.items() if value}


def _present_gpus(node: NodeRecord) -> list[Gpu]:
    gone = {f.subject for f in node.verdict.faults if f.code in _GONE and f.clears_on is not ClearsOn.VERIFICATION}
    return [gpu for gpu in node.verdict.gpus if (gpu.uuid or gpu.product) and gpu.subject not in gone]


def find_odd_devices(fact: str, node: NodeRecord, peer: NodeRecord) -> str:
    """Names the node's devices that make it differ in this fact from the peer; empty if no device stands out."""
    if fact == VBIOS:
        versions = {gpu.subject: gpu.vbios for gpu in _present_gpus(node) if gpu.vbios}
        usual = _list_distinct(gpu.vbios for gpu in _present_gpus(peer))
        return name_odd_devices(versions, usual) if usual in versions.values() else ""
    if fact == GPUS:
        ours, theirs = ({gpu.subject for gpu in _present_gpus(each)} for each in (node, peer))
        # Virtual machines of one kind may each have other addresses.
        return f"{', '.join(sorted(theirs - ours))}: missing" if ours and ours < theirs else ""
    return node.facts.get(DEVICES + fact, "")


def _list_distinct(values: Iterable[str]) -> str:
    return " and ".join(sorted({*values} - {""}))


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def _name_gpus(sets: list[tuple[HardwareKind, AlikeNodes]]) -> dict[HardwareKind, list[AlikeNodes]]:
    """Groups the sets. Without a driver, a GPU has only its PCI id, and gets the name that other nodes give that."""
    models: dict[str, Counter[str]] = {}
    for kind, alike in sets:
        if kind.gpu and GPU_ID in alike.facts:
            models.setdefault(alike.facts[GPU_ID], Counter())[kind.gpu] += len(alike.names)
    groups: dict[HardwareKind, list[AlikeNodes]] = {}
    for kind, alike in sets:
        if (pci_id := alike.facts.pop(GPU_ID, "")) and not kind.gpu:
            if pci_id in models:
                kind = kind._replace(gpu=models[pci_id].most_common(1)[0][0])
            elif models:  # else no node with a driver tells its id, so this may be any of their models
                kind = kind._replace(gpu=f"GPU {pci_id}")
        groups.setdefault(kind, []).append(alike)
    return groups


def _merge_unknown(groups: dict[HardwareKind, list[AlikeNodes]]) -> dict[HardwareKind, list[AlikeNodes]]:
    """Puts nodes that tell only part of their hardware into a group that fits: one with such names, or the largest."""
    merged: dict[HardwareKind, list[AlikeNodes]] = {}
    sizes = {kind: sum(len(alike.names) for alike in sets) for kind, sets in groups.items()}
    stems = {kind: {_stem(alike.names[0]) for alike in sets} for kind, sets in groups.items()}
    for kind in sorted(groups, key=lambda kind: (kind.count(""), -sizes[kind], kind)):  # the best known first
        candidates = [other for other in list(merged)[:_MOST_CANDIDATES] if kind.may_be(other)] if "" in kind else []
        for alike in groups[kind]:
            stem = _stem(alike.names[0])
            best = max(candidates, key=lambda other: (stem in stems[other], sizes[other]), default=kind)
            merged.setdefault(best, []).append(alike)
    return merged
