"""Answers about the whole fleet that several pages need. Each is kept for longer the more it cost."""

import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from nodevet.api.insights import Differences
from nodevet.hub import cliques, differences
from nodevet.hub.storage import View

COOLDOWN_FACTOR = 30  # work is not repeated for this many times as long as it took
T = TypeVar("T")


class SharedAnswer(Generic[T]):
    """Calls a function of the fleet's state, or returns its last answer while that is recent."""

    def __init__(self, work: Callable[[View], T]) -> None:
        self._work = work
        self._answers: WeakKeyDictionary[View, tuple[float, T]] = WeakKeyDictionary()

    def __call__(self, view: View) -> T:
        if view not in self._answers or time.monotonic() >= self._answers[view][0]:
            began, answer = time.thread_time(), self._work(view)
            self._answers[view] = time.monotonic() + (time.thread_time() - began) * COOLDOWN_FACTOR, answer
        return self._answers[view][1]


def find_odd_nodes(view: View) -> Mapping[str, str]:
    """By node, how it differs from its clique."""
    return {name: how for each in cliques.list_cliques(view).cliques for name, how in each.odd.items()}


odd_nodes = SharedAnswer(find_odd_nodes)
_ALL = SharedAnswer(differences.find_differences)
_PUBLIC = SharedAnswer(lambda view: differences.find_differences(view, guest=True))


def fleet_differences(view: View, *, guest: bool) -> Differences:
    return (_PUBLIC if guest else _ALL)(view)
