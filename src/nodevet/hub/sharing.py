"""Holds once what many nodes have in common. Most of a node's record is the same as its neighbour's."""

import functools
from collections.abc import Iterable
from sys import intern
from weakref import WeakValueDictionary

from msgspec.structs import replace

from nodevet.model import CheckResult, Gpu, Verdict

_SHORT = 120  # characters; the cache must not keep long texts alive


class _SharedPairs(dict[str, str]):
    """A dict that several records hold, so it is never changed."""

    __slots__ = ("__weakref__",)


_PAIRS: WeakValueDictionary[int, _SharedPairs] = WeakValueDictionary()


def share_pairs(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns labels or facts as a dict, which is the same object for all nodes that have the same."""
    given = dict(pairs)
    key = hash(frozenset(given.items()))
    if (shared := _PAIRS.get(key)) is None or shared != given:
        shared = _PAIRS[key] = _SharedPairs((intern(name), intern(value)) for name, value in given.items())
    return shared


def share_verdict(verdict: Verdict) -> Verdict:
    """Returns an equal verdict that takes less memory."""
    checks = (_share_check(each) if len(each.name + each.message) <= _SHORT else each for each in verdict.checks)
    return replace(verdict, checks=tuple(checks), gpus=tuple(map(_share_gpu, verdict.gpus)))


@functools.lru_cache(8192)
def _share_check(check: CheckResult) -> CheckResult:
    return replace(check, name=intern(check.name))


def _share_gpu(gpu: Gpu) -> Gpu:
    return replace(
        gpu, subject=intern(gpu.subject), product=intern(gpu.product), slot=intern(gpu.slot), vbios=intern(gpu.vbios)
    )
