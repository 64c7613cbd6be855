"""Reads what a program of nccl-tests prints, from version 1.0 to 2.19."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

MAX_LINES = 50_000  # more would stall the agent; NCCL_DEBUG=INFO gives a few thousand
MAX_LINE = 2000  # characters that are read of each
_LABEL = re.compile(r"^(\[[\w@:.,-]+\]<std(out|err)>:|\s*\d+: )")  # of `mpirun --tag-output` and `srun --label`
_RANK = re.compile(r"#\s+Rank +(\d{1,9}) .*?\bon +(\S+) +device +(\d{1,9}) +\[([\w:.]+)\] *(.*)")
_ROW = re.compile(r"\s*(\d{1,20}) +\d+ +[a-z]\w*(?: +[a-z]+(?= |$))?(.*)")  # size, count, type and operation
_CELL = re.compile(r"-?(\d+(\.\d*)?(e[+-]\d\d)?|inf|nan)|N/A")
_ERROR = re.compile(
    r"Test (CUDA|NCCL|HIP) failure|Test timeout|Invalid number of GPUs|NCCL WARN|(Cuda|NCCL) failure|^# error:"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values *: *(-?\d{1,20})")
_AVERAGE = re.compile(r"Avg bus bandwidth *: *\S+ *(FAILED)?")
_GPUS_ASKED = re.compile(r"# nThread (\d{1,6}) nGpus (\d{1,6})")
_LIBRARY = re.compile(r"nccl-library=(\d+)|NCCL version (\d+\.\d+\.\d+)")


class Rank(NamedTuple):
    number: int
    host: str
    device: int  # CUDA's index
    address: str  # as in 0000:18:00, or in older versions only the bus, as in 0x18
    product: str


class SizeRow(NamedTuple):
    """One size, measured out of place and in place."""

    size: int  # bytes
    bandwidths: list[float]  # on the bus, in GB/s
    wrong: int
    is_checked: bool


class NcclOutput(Struct):
    ranks: list[Rank] = []
    rows: list[SizeRow] = []
    errors: list[str] = []  # the program's own and NCCL's warnings, in their order
    gpus_asked: int = 0  # of one process
    library: str = ""
    out_of_bounds: int | None = None  # None if the footer is missing
    has_average: bool = False
    missed_own_floor: bool = False  # that of NCCL_TESTS_MIN_BW


class _Columns(NamedTuple):
    """How the numbers of a row are laid out."""

    has_root: bool
    width: int = 4  # of each half: time, algbw, busbw, #wrong, and with `-I 1` four more
    counts_wrong: bool = True  # before 2.13 that column is the largest rounding error

    @classmethod
    def of_header(cls, names: list[str]) -> "_Columns":
        places = [place for place, name in enumerate(names) if name == "busbw"]
        return cls("root" in names, places[-1] - places[0] or 4, "#wrong" in names)


def read_output(text: str) -> NcclOutput:
    lines = [_LABEL.sub("", line[:MAX_LINE].rstrip()) for line in text.split("\n", MAX_LINES)[:MAX_LINES]]
    output, columns = NcclOutput(), None
    for line in lines:
        if error := _ERROR.search(line):
            output.errors.append(" ".join(line[error.start() :].split()))
        elif rank := _RANK.search(line):
            output.ranks.append(Rank(int(rank[1]), rank[2], int(rank[3]), rank[4], rank[5].strip()))
        elif asked := _GPUS_ASKED.search(line):
            output.gpus_asked = int(asked[1]) * int(asked[2])
        elif library := _LIBRARY.search(line):
            output.library = output.library or library[1] or library[2]
        elif wrong := _OUT_OF_BOUNDS.search(line):
            output.out_of_bounds = (output.out_of_bounds or 0) + abs(int(wrong[1]))
        elif average := _AVERAGE.search(line):
            output.has_average = True
            output.missed_own_floor |= bool(average[1])
        elif line.startswith("#") and "busbw" in line.split():
            columns = _Columns.of_header(line.split())
    hosts = {rank.host for rank in output.ranks}
    output.rows = [_read_row(size, cells, columns) for size, cells in _join_rows(lines, hosts)]
    return output


def _join_rows(lines: list[str], hosts: set[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row's size and cells. A row is printed in three parts, and NCCL's log lines can come between them."""
    log_start = re.compile("|".join(f"{re.escape(host)}:" for host in [*hosts][:64]) or "$")
    size, cells = None, list[str]()
    for whole in lines:
        line = log_start.split(whole, maxsplit=1)[0]
        if row := _ROW.match(line):
            if size is not None:
                yield size, cells
            size, cells = int(row[1]), _read_cells(row[2])
        elif line.startswith(" "):
            cells += _read_cells(line)
    if size is not None:
        yield size, cells


def _read_cells(text: str) -> list[str]:
    """The cells before any other text. The last may have the start of a log line stuck to it."""
    cells = []
    for word in text.split():
        if _CELL.fullmatch(word):
            cells.append(word)
            continue
        if (cell := _CELL.match(word)) and re.fullmatch(r"NCCL|\[.*|[A-Za-z][\w.-]*:.*", word[cell.end() :]):
            cells.append(cell[0])
        break
    return cells


def _read_row(size: int, cells: list[str], columns: _Columns | None) -> SizeRow:
    columns = columns or _Columns(has_root=cells[:1] == ["-1"] or len(cells) == 9)
    cells = cells[columns.has_root :]
    halves = [half for start in (0, columns.width) if len(half := cells[start : start + 4]) == 4]
    checks = [float(half[3]) for half in halves if half[3] != "N/A"]
    wrong = sum(int(min(count, 1e18)) for count in checks if columns.counts_wrong and count >= 1)
    return SizeRow(size, [float(half[2]) for half in halves if half[2] != "N/A"], wrong, bool(checks))
