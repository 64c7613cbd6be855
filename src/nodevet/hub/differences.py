"""Finds the facts in which a few nodes differ from their peers."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from nodevet.api.insights import Difference, Differences, FactValue, PeerGroup, describe_difference
from nodevet.config.hosts import fold
from nodevet.hub.peers import AlikeNodes, find_odd_devices, group_peers
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import View
from nodevet.model import one_line
from nodevet.model.facts import ABSENT, AGENT_CONFIG, CONFIG, DEVICES, FEWEST_PEERS, GIB, MEMORY

MEMORY_TOLERANCE = 0.01  # firmware and the kernel keep a little, and not the same on each node
COOLDOWN_FACTOR = 20  # an answer is kept for this many times as long as it took


class _Disagreement(NamedTuple):
    """One fact that has several values among peers."""

    fact: str
    sides: list[tuple[str, list[str]]]  # each value with its nodes, the commonest first

    @property
    def undecided(self) -> str:
        total = sum(len(names) for _, names in self.sides)
        return "too few peers" if total < FEWEST_PEERS else "" if 2 * len(self.sides[0][1]) > total else "no majority"


class _CachedSentences(NamedTuple):
    until: float
    by_node: Mapping[str, tuple[str, ...]]


_cache: WeakKeyDictionary[View, dict[bool, _CachedSentences]] = WeakKeyDictionary()


def find_differences(view: View, names: Collection[str] | None = None, *, guest: bool = False) -> Differences:
    """Compares the whole fleet, and tells what concerns `names`. A guest is told nothing of the configuration."""
    return compare_nodes(view[NODES], names, guest=guest)


def differences_by_node(view: View, *, guest: bool = False) -> Mapping[str, tuple[str, ...]]:
    """For each node that differs from a majority of its peers, how. In a large fleet it may be some seconds old."""
    cached = _cache.setdefault(view, {}).get(guest)
    if not cached or time.monotonic() >= cached.until:
        began, by_node = time.thread_time(), _describe_by_node(view[NODES], guest)
        cached = _CachedSentences(time.monotonic() + (time.thread_time() - began) * COOLDOWN_FACTOR, by_node)
        _cache[view][guest] = cached
    return cached.by_node


def differences_of(view: View, name: str, *, guest: bool = False) -> tuple[str, ...]:
    """How one node differs, such as `driver: 570.86.15, while 63 peers have 580.65.06`."""
    return differences_by_node(view, guest=guest).get(name, ())


def compare_nodes(nodes: Mapping[str, NodeRecord], names: Collection[str] | None, *, guest: bool) -> Differences:
    asked = set(nodes if names is None else names)
    differences, groups, odd = [], [], set[str]()
    largest_first = sorted(group_peers(nodes).items(), key=lambda group: -sum(len(alike.names) for alike in group[1]))
    for kind, sets in largest_first:
        members = [name for alike in sets for name in alike.names]
        if asked.isdisjoint(members):
            continue
        groups.append(PeerGroup(hardware=str(kind), count=len(members), hosts=fold(asked.intersection(members))))
        for found in _find_disagreements(sets, guest):
            (usual, majority), undecided = found.sides[0], found.undecided
            expected = None if undecided else _fact_value(usual, len(majority), ())  # folding thousands is slow
            others = found.sides if undecided else found.sides[1:]
            sides = [(value, len(having), asked.intersection(having)) for value, having in others]
            if not (concerned := [name for _, _, ours in sides for name in ours]):
                continue
            odd.update(concerned if expected else ())
            values = tuple(
                _fact_value(value, count, ours, _find_devices(nodes, found, ours))
                for value, count, ours in sides
                if ours or undecided
            )
            fact = one_line(found.fact, 128)
            differences.append(
                Difference(hardware=str(kind), fact=fact, expected=expected, values=values, undecided=undecided)
            )
    return Differences(
        differences=tuple(differences),
        hosts=fold(odd),
        groups=tuple(groups),
        silent=fold(name for name in asked if nodes[name].silent),
        without_facts=fold(name for name in asked if not nodes[name].facts),
    )


def _fact_value(value: str, count: int, names: Iterable[str], devices: Mapping[str, str] = {}) -> FactValue:
    by_text: dict[str, list[str]] = {}
    for name, text in sorted(devices.items()):
        by_text.setdefault(text, []).append(name)
    folded = {text: fold(having) for text, having in by_text.items()}
    return FactValue(value=one_line(value, 128), count=count, hosts=fold(names), devices=folded)


def _find_devices(nodes: Mapping[str, NodeRecord], found: _Disagreement, names: Iterable[str]) -> dict[str, str]:
    """By node, its devices that stand out."""
    peer = nodes[found.sides[0][1][0]]
    return {name: one_line(text, 200) for name in names if (text := find_odd_devices(found.fact, nodes[name], peer))}


def _describe_by_node(nodes: Mapping[str, NodeRecord], guest: bool) -> dict[str, tuple[str, ...]]:
    said: dict[str, tuple[str, ...]] = {}
    for sets in group_peers(nodes).values():
        for found in _find_disagreements(sets, guest):
            (usual, majority), *others = found.sides
            for value, names in () if found.undecided else others:
                sentence = one_line(describe_difference(found.fact, value, _fact_value(usual, len(majority), ())))
                devices = {name: f"{sentence} ({text})" for name, text in _find_devices(nodes, found, names).items()}
                said |= {name: (*said.get(name, ()), devices.get(name, sentence)) for name in names}
    return said


def _find_disagreements(sets: list[AlikeNodes], guest: bool) -> Iterator[_Disagreement]:
    by_fact: dict[str, dict[str, list[AlikeNodes]]] = {}
    for alike in sets:
        for fact, value in alike.facts.items():
            if not fact.startswith(DEVICES):
                by_fact.setdefault(fact, {}).setdefault(value, []).append(alike)
    for fact in sorted(by_fact, key=lambda fact: (fact.startswith(CONFIG), fact.lower())):
        values = by_fact[fact]
        if fact.startswith(CONFIG):
            if guest:
                continue
            # Any other fact that a node lacks could not be read, and is no difference.
            if lacking := [alike for alike in sets if fact not in alike.facts and AGENT_CONFIG in alike.facts]:
                values[ABSENT] = lacking
        if len(values) > 1 and len(sides := _merge_equal_values(fact, values)) > 1:
            yield _Disagreement(fact, sorted(sides.items(), key=lambda side: (-len(side[1]), side[0])))


def _merge_equal_values(fact: str, values: Mapping[str, list[AlikeNodes]]) -> dict[str, list[str]]:
    """The nodes by value, where values that mean the same are one."""
    counts = Counter({value: sum(len(alike.names) for alike in sets) for value, sets in values.items()})
    same = _match_digests(counts) if fact.startswith(CONFIG) else _match_sizes(counts) if fact == MEMORY else {}
    sides: dict[str, list[str]] = {}
    for value, sets in values.items():
        sides.setdefault(same.get(value, value), []).extend(name for alike in sets for name in alike.names)
    return sides


def _match_digests(counts: Counter[str]) -> dict[str, str]:
    """Of a node's two digests, takes the commoner. Its name may be in the table as its own, or as on every node."""
    totals: Counter[str] = Counter()
    for value, count in counts.items():
        totals.update(dict.fromkeys(value.split(), count))
    return {value: max(value.split(), key=totals.__getitem__, default=value) for value in counts}


def _match_sizes(counts: Counter[str]) -> dict[str, str]:
    """Maps each size to the commonest that is within the tolerance."""
    numbers = ((value, value.removesuffix(GIB)[:12]) for value, _ in counts.most_common(1000))
    sizes = {value: int(number) for value, number in numbers if number.isdecimal()}
    same: dict[str, str] = {}
    for usual, size in sizes.items():
        if usual not in same:
            near = (value for value, other in sizes.items() if abs(other - size) <= max(1, size * MEMORY_TOLERANCE))
            same = dict.fromkeys(near, usual) | same
    return same
