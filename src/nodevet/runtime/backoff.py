"""Exponential back-off between the tries of something that keeps failing."""

import random


def backoff(failures: int, first: float, longest: float, jitter: float = 0.0) -> float:
    """The seconds to wait after this many earlier failures in a row. `jitter` takes up to that share off, at random."""
    return min(first * 2.0 ** min(failures, 20), longest) * (1 - jitter * random.random())
