"""Counts the bytes that the whole node has moved."""

import contextlib
from pathlib import Path

import psutil

_PAGE = 4096


def network_bytes() -> int:
    """Sent and received on all interfaces, and by RDMA, which the interfaces don't count."""
    counters = psutil.net_io_counters()
    total = counters.bytes_sent + counters.bytes_recv if counters else 0
    # EFA has counters of its own. The usual ones count words of four bytes.
    for pattern, unit in (("counters/port_*_data", 4), ("hw_counters/[rt]x_bytes", 1)):
        for file in Path("/sys/class/infiniband").glob(f"*/ports/*/{pattern}"):
            with contextlib.suppress(OSError, ValueError):
                total += unit * int(file.read_text())
    return total


def flushed_bytes() -> int:
    """Written back from the page cache to disks and file servers."""
    with contextlib.suppress(OSError, IndexError):
        return _PAGE * int(Path("/proc/vmstat").read_text().partition("\nnr_written ")[2].split()[0])
    return 0
