"""Says whose fault a job's failure was, from its output alone.

`reading` gives blocks of text, `scanner` finds the lines that match the `rules`, `prefixes` and `layout` place each
line on a host, and `judging` weighs them.
"""

from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from nodevet.checks.kernel.unpack import DamagedLog
from nodevet.errors import BadInput, reason_of
from nodevet.jobs.output.judging import RunJudge
from nodevet.jobs.output.layout import short_name
from nodevet.jobs.output.reading import read_blocks
from nodevet.jobs.output.result import OutputBlame
from nodevet.jobs.output.scanner import OutputScanner
from nodevet.model import one_line

__all__ = ["OutputBlame", "blame_output"]


def blame_output(source: Path | BinaryIO, hosts: Collection[str] = ()) -> OutputBlame:
    """Judges the last run in a job's output. A stream is read from its present position, and is left open.

    If `hosts` are given, no other host is named, and each name is spelled as it is there.
    """
    try:
        if not isinstance(source, Path):
            return _judge(source, hosts)
        if source.is_char_device():
            raise BadInput("it is a device, which may never end")
        with source.open("rb") as stream:
            return _judge(stream, hosts)
    except (OSError, BadInput) as error:
        name = one_line(str(source)) if isinstance(source, Path) else "the job's output"
        why = reason_of(error).replace("nodevet scan -", "nodevet blame --log -")
        raise BadInput(f"can't read {name}: {why}") from None


def _judge(stream: BinaryIO, hosts: Collection[str]) -> OutputBlame:
    allocation = {short_name(host).lower(): host for host in hosts}
    scanner = OutputScanner(allocation)
    notes = []
    try:
        for block in read_blocks(stream):
            scanner.feed(block)
    except DamagedLog as damage:
        if not scanner.run:
            raise
        notes.append(f"only a part was read, as {damage}")
    run = scanner.run
    if not run and scanner.earlier_run:
        run = scanner.earlier_run
        notes.append("the output goes on after that, and shows no other failure")
    answer = RunJudge(run, allocation).judge()
    return replace(answer, reason="; ".join([answer.reason, *notes]))
