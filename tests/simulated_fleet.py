"""Simulated fleets for the comparison of measurements. The tests and a benchmark share it."""

import random
from datetime import UTC, datetime

from nodevet.model import Better, ComparedMeasurement, Comparison
from nodevet.policy import outliers

TIME = datetime(2026, 3, 2, tzinfo=UTC)


def measurement(value, subject="node", node="n0", **fields):
    fields = {"name": "gemm", "unit": "TFLOP/s", "better": Better.HIGHER, "check": "load", "time": TIME, **fields}
    return ComparedMeasurement(value=value, subject=subject, node=node, **fields)


class Fleet:
    """Nodes whose devices differ by a normal `spread`, of which `noise` is new at each run. Some are 15% slow."""

    def __init__(self, seed, nodes, spread, *, slow=0, devices=8, noise=0.005):
        self._random = random.Random(seed)
        self._noise = noise
        own = (spread**2 - noise**2) ** 0.5
        places = [(f"n{node}", f"gpu:0000:{slot:02x}:00") for node in range(nodes) for slot in range(devices)]
        self.slow = set(self._random.sample(places, slow))
        self.speeds = {
            place: 640 * self._random.gauss(1, own) * (0.85 if place in self.slow else 1) for place in places
        }

    def run(self, nodes=None):
        return [
            measurement(speed * self._random.gauss(1, self._noise), subject, node)
            for (node, subject), speed in self.speeds.items()
            if nodes is None or node in nodes
        ]

    def find_outliers(self, *, hub=True):
        """The devices that two runs convict. With no hub, a node has only its own siblings."""
        first = self.run()
        peers = outliers.find_norms(first) if hub else {}
        first = _compare_each_node(first, peers)
        second = _compare_each_node(self.run({each.node for each in first if outliers.is_bad(each)}), peers)
        confirmed = outliers.confirm(first, second)
        return {(each.node, each.subject) for each in confirmed if each.comparison is Comparison.OUTLIER}


def _compare_each_node(measurements, peers):
    nodes = {}
    for each in measurements:
        nodes.setdefault(each.node, []).append(each)
    return [each for own in nodes.values() for each in outliers.compare(own, peers)]
