"""Reads what `ib_write_bw` prints."""

import re

from nodevet.host.commands import Completed

# Before 2024 it printed MB/sec, and meant MiB.
_TO_GIGABITS = {"Gb": 1.0, "MiB": 8 * 2**20 / 1e9, "MB": 8 * 2**20 / 1e9}
_HEADER = re.compile(r"#bytes\s+#iterations\s+BW peak\[\w+/sec\]\s+BW average\[(Gb|MiB|MB)/sec\]")
_ROW = re.compile(r"^ *(\d{1,12})[ \t]+\d+[ \t]+\S+[ \t]+(\d{1,12}(?:\.\d+)?)[ \t]+\d", re.MULTILINE)
_FAILED_STATUS = re.compile(r"Failed status\b.*")
_NO_LOCKED_MEMORY = re.compile(r"Couldn't (allocate MR|create CQ)|Unable to create QP|RLIMIT_MEMLOCK")
_NOISE = re.compile(r"Conflicting CPU frequency|^\W*$")


def parse_bandwidth(output: str) -> float | None:
    """The average Gb/s for the largest message, or None if there is no result."""
    if not (header := _HEADER.search(output)):
        return None
    rows = [(int(size), float(average)) for size, average in _ROW.findall(output, header.end())]
    return max(rows)[1] * _TO_GIGABITS[header[1]] if rows else None


def was_refused(done: Completed) -> bool:
    """Whether the client found no server."""
    return "Couldn't connect to" in done.stderr


def find_transfer_error(done: Completed) -> str | None:
    """The error with which the adapter ended a write, if it did."""
    text = f"{done.stderr}\n{done.stdout}"
    if "Completion with error" not in text:
        return None
    return status[0].strip() if (status := _FAILED_STATUS.search(text)) else "completion with error"


def is_unanswered(error: str) -> bool:
    """Whether a transfer's error only says that the other end never answered, which is status 12."""
    return bool(re.search(r"status 12:|\(12\)", error))


def explain_exit(done: Completed) -> str:
    """Why the program gave no result. This completes a sentence that begins with its name."""
    if interruption := done.find_interruption():
        return interruption
    if match := _NO_LOCKED_MEMORY.search(done.stderr):
        return f"may be unable to lock memory ({match[0]}); check the limit that `ulimit -l` shows"
    lines = [line.strip() for line in done.stderr.splitlines() if not _NOISE.search(line)]
    what = f"exited with status {done.status}" if done.status else "printed no result"
    return f"{what}: {lines[0]}" if lines else what  # the first line has the cause, and the others its effects
