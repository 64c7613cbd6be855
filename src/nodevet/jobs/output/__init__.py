"""Says whose fault a job's failure was, from its output alone."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from nodevet.errors import BadInput, reason_of
from nodevet.jobs.output.result import OutputBlame
from nodevet.model import Culprit, one_line

__all__ = ["OutputBlame", "blame_output"]


def blame_output(source: Path | BinaryIO, hosts: Collection[str] = ()) -> OutputBlame:
    """Reads a job's output. If `hosts` are given, no other host is named."""
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return blame_output(file, hosts)
        except OSError as error:
            raise BadInput(f"can't read {source}: {reason_of(error)}") from None
    for number, line in enumerate(source, 1):
        text = one_line(line.decode(errors="replace"))
        if (match := re.search(r"Node failure on ([\w-]+)", text)) and (not hosts or match[1] in hosts):
            return OutputBlame(
                node=match[1],
                nodes=(match[1],),
                culprit=Culprit.NODE,
                reason="Slurm lost it",
                line=text,
                line_number=number,
            )
    return OutputBlame(node="", culprit=Culprit.UNKNOWN, reason="no line shows a cause")
