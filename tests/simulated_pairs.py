"""A simulated allocation, on which the search in pairs runs to its end."""

import random

from nodevet.policy.pairing import MAX_ROUNDS, decide
from nodevet.policy.pairing_trials import PairOutcome, Trial

SPEED = 100.0


class Fabric:
    """A pair is as fast as the slowest thing on its path.

    `faults` gives a share of the usual speed, or a `PairOutcome`, for a node, a pair, a leaf switch or `up:LEAF`.
    `noise` is that of each run, and `spread` is the lasting difference between healthy nodes.
    """

    def __init__(self, count, faults=(), *, leaf_size=0, noise=0.0, spread=0.0, seed=0):
        self.random = random.Random(seed)
        self.nodes = [f"n{number:04}" for number in range(count)]
        self.leaves = {node: f"s{at // leaf_size}" for at, node in enumerate(self.nodes)} if leaf_size else {}
        self.faults = {self._name(key): fault for key, fault in dict(faults).items()}
        self.noise = noise
        self.own = {node: self.random.gauss(1, spread) for node in self.nodes}
        self.rounds = 0
        self.named_in = {}  # the round after which each node was first named

    def _name(self, key):
        if isinstance(key, tuple):
            return tuple(map(self._name, key))
        return self.nodes[key] if isinstance(key, int) else key

    def run(self, pair):
        leaves = {self.leaves.get(node) for node in pair}
        parts = [*pair, pair, *leaves, *(f"up:{leaf}" for leaf in leaves if len(leaves) > 1)]
        faults = [self.faults[part] for part in parts if part in self.faults]
        if broken := [fault for fault in faults if isinstance(fault, PairOutcome)]:
            return Trial(pair, broken[0])
        share = min(faults, default=1) * min(self.own[node] for node in pair)
        return Trial(pair, PairOutcome.MEASURED, SPEED * share * self.random.gauss(1, self.noise))

    def search(self):
        self.trials = []
        while True:
            decision = decide(self.nodes, self.trials, self.leaves)
            self.named_in = {node: self.named_in.get(node, self.rounds) for node in decision.nodes}
            if not decision.next_pairs or self.rounds == MAX_ROUNDS:
                return decision
            busy = [node for pair in decision.next_pairs for node in pair]
            assert len(busy) == len(set(busy))
            self.trials += map(self.run, decision.next_pairs)
            self.rounds += 1
