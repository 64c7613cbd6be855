"""Chooses which of the free devices a container should get."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from nodevet.agent.handle import InventoryGpu
from nodevet.schedulers.kubernetes.plugin.offers import Offers

MAX_SETS = 300  # with more, we don't try them all
MAX_SEEDS = 16  # GPUs from which a greedy search starts


def prefer(offers: Offers, available: Iterable[str], required: Iterable[str], size: int) -> list[str]:
    """The ids of the best `size` devices. The work grows with the devices that we have, not with what is asked."""
    chosen, on_offer = list(dict.fromkeys(required)), set(available)
    on_offer.difference_update(chosen)
    free = [name for name in offers if name in on_offer]
    wanted = max(0, min(size - len(chosen), len(free)))
    if wanted in (0, len(free)):
        return chosen + free[:wanted]
    ours = [name for name in chosen if name in offers]
    whole = len({offer.gpu.subject for offer in offers.values()}) == len(offers)
    return chosen + (_best_connected if whole else _spread_replicas)(offers, free, ours, wanted)


def _best_connected(offers: Offers, free: Sequence[str], chosen: Sequence[str], wanted: int) -> list[str]:
    """The best connected set; among equals, the one that leaves the best behind."""
    names, gpus = [*free, *chosen], {offer.gpu.subject for offer in offers.values()}
    score = {a: {b: _link_score(offers[a].gpu, offers[b].gpu, gpus) * (a != b) for b in names} for a in free}
    to_chosen = {a: sum(score[a][b] for b in chosen) for a in free}
    to_free = {a: sum(score[a][b] for b in free) for a in free}

    def rank(picks: Sequence[str]) -> tuple[int, int]:
        within = sum(score[a][b] for a, b in itertools.combinations(picks, 2))
        return within + sum(to_chosen[a] for a in picks), within - sum(to_free[a] for a in picks)

    def grow_from(pick: str) -> list[str]:
        picks, to_picks = [pick], to_chosen
        while len(picks) < wanted:
            to_picks = {a: before + score[pick][a] for a, before in to_picks.items() if a != pick}
            picks.append(pick := max(to_picks, key=to_picks.__getitem__))
        return picks

    few = math.comb(len(free), wanted) <= MAX_SETS
    sets: Iterable[Sequence[str]] = itertools.combinations(free, wanted) if few else map(grow_from, free[:MAX_SEEDS])
    return list(max(sets, key=rank))


def _link_score(one: InventoryGpu, other: InventoryGpu, gpus: Collection[str]) -> int:
    """How well two GPUs are connected. NVLinks, direct or through a switch, count far more than one NUMA node."""
    mine, theirs = one.layout, other.layout
    links = max(mine.peers.get(other.subject, 0), theirs.peers.get(one.subject, 0))
    links += sum(min(count, theirs.peers.get(end, 0)) for end, count in mine.peers.items() if end not in gpus)
    return 100 * links + (mine.numa is not None and mine.numa == theirs.numa)


def _spread_replicas(offers: Offers, free: Sequence[str], chosen: Sequence[str], wanted: int) -> list[str]:
    """Chooses replicas of different devices before two of one, and the least shared first."""
    spare = Counter(offers[name].uuid for name in free)
    taken = Counter(offers[name].uuid for name in chosen)
    rank = {}
    for name in free:
        uuid = offers[name].uuid
        rank[name] = taken[uuid], -spare[uuid]
        taken[uuid] += 1
    return sorted(free, key=rank.__getitem__)[:wanted]
