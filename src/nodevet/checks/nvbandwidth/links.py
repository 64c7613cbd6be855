"""Reduces a matrix of the links between GPUs to one number for each GPU.

A bad GPU slows all its links, and so one link of each partner. Its best link therefore tells it from its partners.
Links that the board makes faster than the rest are left out of that, or the GPUs without one would look slow.
"""

import math
from statistics import median_high
from typing import NamedTuple

from nodevet.checks.nvbandwidth.report import Cells

FASTER_BY_DESIGN = 1.1  # times the board's usual link, as for two GPUs on one PCIe switch
BRIDGE = 4.0  # times the board's usual link: NVLink, where most GPUs reach each other over PCIe
SLOW = 0.95  # of the board's usual link; such a GPU explains its slow links, so they say nothing about the other end


class LinkSummary(NamedTuple):
    """Values of cells, by the GPU's index."""

    usual: dict[int, float]  # its best ordinary link, in the worse of the two directions
    bridge: dict[int, float]  # the same of its bridges, if it has any
    worst: float | None  # the worst link that no slow GPU explains


class _Link(NamedTuple):
    speed: float  # higher is better, also for a latency
    value: float
    source: int
    target: int


def summarize_links(cells: Cells, *, is_latency: bool) -> LinkSummary:
    links = [
        _Link(1 / value if is_latency else value, value, source, target)
        for source, row in enumerate(cells)
        for target, value in enumerate(row)
        if value is not None and source != target
    ]
    if not links:
        return LinkSummary({}, {}, None)
    usual_speed = _find_usual_speed(links)
    usual = _find_best(links, ceiling=usual_speed * FASTER_BY_DESIGN)
    slow = {gpu for gpu, link in usual.items() if link.speed < usual_speed * SLOW}
    unexplained = [link for link in links if not {link.source, link.target} & slow]
    bridges = _find_best([link for link in unexplained if link.speed > usual_speed * BRIDGE])
    return LinkSummary(
        {gpu: link.value for gpu, link in usual.items()},
        {gpu: link.value for gpu, link in bridges.items()},
        min(unexplained).value if unexplained else None,
    )


def _find_usual_speed(links: list[_Link]) -> float:
    sources = {link.source for link in links}
    of_gpus = median_high(median_high(link.speed for link in links if link.source == gpu) for gpu in sources)
    of_links = median_high(link.speed for link in links)
    return of_links if of_gpus > of_links * BRIDGE > 0 else of_gpus  # they differ so for a bridged pair among three


def _find_best(links: list[_Link], ceiling: float = math.inf) -> dict[int, _Link]:
    """Each GPU's best link under the ceiling, or else its slowest; of sending and receiving, the worse."""
    directions: dict[tuple[int, bool], list[_Link]] = {}
    for link in links:
        directions.setdefault((link.source, True), []).append(link)
        directions.setdefault((link.target, False), []).append(link)
    best: dict[int, _Link] = {}
    for (gpu, _), own in directions.items():
        link = max((link for link in own if link.speed <= ceiling), default=min(own))
        best[gpu] = min(link, best.get(gpu, link))
    return best
