"""Reads measurements from the lines of information in DCGM's results."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nodevet.checks.vendor.design import join_setup
from nodevet.model import Better, Measurement

_NUMBER = r"\s*(\d{1,12}(?:\.\d+)?(?:e\+?\d\d?)?)"


class _RateLine(NamedTuple):
    name: str
    pattern: str  # `{}` stands for the number
    unit: str
    better: Better | None = Better.HIGHER
    tolerance: float | None = None
    over_pcie: bool = False


_LINES = (
    _RateLine("host_to_gpu", "Host to GPU bandwidth:{} GB/s", "GB/s", over_pcie=True),
    _RateLine("gpu_to_host", "GPU to Host bandwidth:{} GB/s", "GB/s", over_pcie=True),
    _RateLine("host_both_ways", "bidirectional bandwidth:{} GB/s", "GB/s", tolerance=0.25, over_pcie=True),
    _RateLine("host_to_gpu_latency", "Host to GPU latency:{} us", "us", Better.LOWER, 0.5, over_pcie=True),
    _RateLine("gpu_to_host_latency", "GPU to Host latency:{} us", "us", Better.LOWER, 0.5, over_pcie=True),
    _RateLine("host_both_ways_latency", "bidirectional latency:{} us", "us", Better.LOWER, 0.5, over_pcie=True),
    _RateLine("gemm", "calculated at approximately{} gigaflops", "GFLOP/s"),
    _RateLine("stress_level", "relative stress level{}", "GFLOP/s"),
    _RateLine("max_power", "max power:{} W", "W", better=None),
)


def read_rates(info: str, setup: str, link: str) -> Iterator[Measurement]:
    """The measurements in one GPU's lines. If iterations repeat a line, the last counts."""
    for line in _LINES:
        if values := re.findall(line.pattern.format(_NUMBER), info):
            same = join_setup(setup, link if line.over_pcie else "")
            yield Measurement(line.name, float(values[-1]), line.unit, line.better, same, line.tolerance)
