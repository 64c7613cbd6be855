"""Turns the matrices of `nvbandwidth` into measurements of the GPUs and of the node."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodevet.checks.nvbandwidth.links import summarize_links
from nodevet.checks.nvbandwidth.report import Matrix
from nodevet.checks.vendor.design import SlotDesign, join_setup
from nodevet.model import Better, Measurement, Subject
from nodevet.policy.comparison import FEWEST

BOTH_WAYS_TOLERANCE, LATENCY_TOLERANCE = 0.25, 0.3
# These load many GPUs at once, so each number depends on the other GPUs and on what they share.
_CROWDED = re.compile(r"all_to_|_to_all|multinode")


class CopiedGpu(NamedTuple):
    """The GPU of one column."""

    subject: str
    product: str
    setup: str
    design: SlotDesign


def measure(matrix: Matrix, gpus: Sequence[CopiedGpu], selection: str) -> Iterator[tuple[str, Measurement]]:
    """Gives subjects with their measurements. `selection` says which GPUs took part, if not all did."""
    unit, better = ("ns", Better.LOWER) if matrix.is_latency else ("GB/s", Better.HIGHER)
    tolerance = LATENCY_TOLERANCE if matrix.is_latency else BOTH_WAYS_TOLERANCE if "bidir" in matrix.name else None

    def make(suffix: str, value: float, *setup: str) -> Measurement:
        compared = None if _CROWDED.search(matrix.name) else better
        return Measurement(matrix.name + suffix, value, unit, compared, join_setup(*setup), tolerance)

    if len(matrix.cells) == 1:
        for gpu, value in zip(gpus, matrix.cells[0], strict=True):
            if value is not None:
                yield gpu.subject, make("", value, gpu.setup, gpu.design.link)
        return
    summary, company = summarize_links(matrix.cells, is_latency=matrix.is_latency), selection or f"{len(gpus)} GPUs"
    for suffix, values in (("", summary.usual), ("_bridge", summary.bridge)):
        for index, value in values.items():
            yield gpus[index].subject, make(suffix, value, gpus[index].setup, *gpus[index].design, company)
    if summary.worst is not None:
        yield Subject.NODE, make("_worst", summary.worst, gpus[0].setup, company)


def find_isolated(matrix: Matrix, gpus: Sequence[CopiedGpu]) -> CopiedGpu | None:
    """The one GPU that reaches no other, if the others are built in like it and all reach each other."""
    count, cells = len(matrix.cells), matrix.cells
    if count <= FEWEST or len({(gpu.product, gpu.design) for gpu in gpus}) > 1:
        return None
    missing = [{a, b} for a in range(count) for b in range(count) if a != b and cells[a][b] is None]
    common = set.intersection(*missing) if len(missing) == 2 * (count - 1) else set()
    return gpus[common.pop()] if common else None
