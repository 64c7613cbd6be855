"""Reads the JSON of `nvbandwidth`, which it has had since version 0.5."""

import math
import re
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from nodevet.checks.vendor.documents import find_objects

MAX_GPUS = 128
Cells = list[list[float | None]]  # None where there was nothing to measure
_DEVICE = re.compile(r"(?:\d+: *)?(.*?)(?: *\(([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?\).*)?", re.IGNORECASE)


class ListedGpu(NamedTuple):
    product: str
    address: str  # empty before version 0.7


class Matrix(NamedTuple):
    """The result of one test: a single row with a cell for each GPU, or a row for each GPU."""

    name: str
    cells: Cells
    is_latency: bool


class CopyReport(Struct):
    gpus: list[ListedGpu] = []  # in CUDA's order
    matrices: list[Matrix] = []
    version: str = ""
    error: str = ""  # which ended the program
    broken_tests: list[str] = []  # each as a sentence
    is_whole: bool = False


class _JsonTestcase(Struct):
    name: str = "a test"
    status: str = ""
    error: str = ""
    bandwidth_description: str = ""
    bandwidth_matrix: list[list[str | float | None]] = []


class _JsonReport(Struct):
    version: str = ""
    error: str = ""
    devices: list[str] | None = field(name="GPU Device list", default=None)
    testcases: list[_JsonTestcase] = []


def read_report(output: str) -> CopyReport:
    found = find_objects(output, '"nvbandwidth"')
    try:
        documents = [
            msgspec.convert(each["nvbandwidth"], _JsonReport) for each in found.objects if "nvbandwidth" in each
        ]
    except msgspec.ValidationError as error:
        return CopyReport(error=f"its report has an unknown form: {error}")
    if not documents:
        return CopyReport()
    last = documents[-1]  # each error prints all of it again
    report = CopyReport(version=last.version, is_whole=not found.has_damage)
    errors = [*(each.error for each in documents), *(test.error for test in last.testcases)]
    report.error = " ".join(" ".join(dict.fromkeys(errors)).split())
    names = (_DEVICE.fullmatch(" ".join(line[:300].split())) for line in (last.devices or [])[:MAX_GPUS])
    report.gpus = [ListedGpu(name[1], name[2] or "") for name in names if name]
    for test in {each.name: each for each in last.testcases}.values():  # "Error" follows a stale "Running"
        if test.status == "Passed":
            _add_matrix(report, test)
        elif test.status != "Waived":
            why = "there is no such test" if test.status == "ERROR" else f"it ended with the status {test.status!r}"
            report.broken_tests.append(f"{test.name}: {why}")
    return report


def _add_matrix(report: CopyReport, test: _JsonTestcase) -> None:
    rows = test.bandwidth_matrix
    count = len(report.gpus) or (len(rows[0]) if rows else 0)
    is_latency = "latency" in test.name or "(ns)" in test.bandwidth_description
    try:
        cells = [[_read_cell(cell, is_latency) for cell in row] for row in rows]
    except ValueError:
        cells = []
    # A test of both directions gives three matrices, one below the other. The last has their sums.
    if 0 < count <= MAX_GPUS and len(cells) in (1, count, 3 * count) and all(len(row) == count for row in cells):
        report.matrices.append(Matrix(test.name, cells[-count:], is_latency))
    else:
        report.broken_tests.append(f"{test.name}: its matrix cannot be read")


def _read_cell(cell: str | float | None, is_latency: bool) -> float | None:
    if cell is None or cell == "N/A":
        return None
    if not 0 <= (value := float(cell)) < math.inf:
        raise ValueError(cell)
    return None if is_latency and not value else value
