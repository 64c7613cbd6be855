import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import click

from nodevet.checks import Check
from nodevet.checks.kernel import scan as logs
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.unpack import unpack
from nodevet.cli import options, output
from nodevet.config import Document
from nodevet.errors import BadInput, reason_of
from nodevet.model import Culprit, Fault, State, one_line

_ERROR_TITLES = {
    Culprit.NODE: "Errors of the node that end a job, and leave the node fit for the next",
    Culprit.SHARED: "Errors of something shared that end a job",
    Culprit.UNKNOWN: "Errors that can end a job, and may not be its fault",
    Culprit.JOB: "Job errors, which are not the node's fault",
}


@click.command()
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@click.option("--rules", type=options.FILE, multiple=True, metavar="FILE", help="More rules; may be repeated.")
@options.config
@options.as_json
def scan(file: str, rules: tuple[Path, ...], config: Path | None, as_json: bool) -> int:
    """Give the verdict that a kernel log implies.

    FILE is from dmesg, journalctl, syslog, a log store or nvidia-bug-report.sh, of one host or many. It may be
    compressed with gzip, xz or bzip2; - is standard input.
    """
    checks = _configured_checks(config)
    files = [path for check in checks for path in getattr(check, "rules", ())]
    loaded = Rules.load((*dict.fromkeys([*files, *rules]),))
    codes = {code: severity for check in checks for code, severity in check.codes.items()}
    name = "standard input" if file == "-" else file
    try:
        with _open(file) as stream:
            result = logs.scan(unpack(stream), loaded, codes)
    except (OSError, BadInput) as error:
        raise BadInput(f"can't scan {name}: {reason_of(error)}") from None
    for number, verdict in enumerate(sorted(result.verdicts, key=lambda v: list(State).index(v.state), reverse=True)):
        if as_json:
            output.json(verdict)
            continue
        if number:
            output.say()
        _show(verdict, result.undated)
    for note in result.notes:
        click.echo(f"nodevet: {one_line(name)}: {note}", err=True)
    if any(verdict.state is State.UNHEALTHY for verdict in result.verdicts):
        return 1
    return 2 if result.unplaced else 0


def _configured_checks(config: Path | None) -> list[Check]:
    if not Document.load(config).files:  # spares importing every default check
        return []
    from nodevet.cli import wiring

    return [check for check in wiring.load(config).checks.values() if check.kind == "kernel_log"]


def _open(file: str) -> BinaryIO:
    if file == "-" and not sys.stdin:
        raise BadInput("it is closed")
    stream = sys.stdin.buffer if file == "-" else Path(file).open("rb")  # noqa: SIM115
    if stream.isatty():
        click.echo("Paste the log, then press Ctrl-D.", err=True)
    elif file != "-" and Path(file).is_char_device():
        raise BadInput("it is a device, which may never end; try: dmesg | nodevet scan -")
    return stream


def _show(verdict: logs.HostVerdict, undated: datetime) -> None:
    if not (verdict.faults or verdict.job_errors or verdict.earlier):
        output.table((), [(verdict.state, verdict.reason or "nothing in this log is a fault")])
        return
    host = "" if verdict.node == logs.NAMELESS else f"{verdict.node}: "
    output.table((), [(verdict.state, host + _summarize(verdict)), ("remedy", verdict.remedy)])
    _faults("Faults, the root cause first" if verdict.faults[1:] else "Fault", verdict.faults, undated)
    for culprit, title in _ERROR_TITLES.items():
        if errors := [error for error in verdict.job_errors if error.culprit is culprit]:
            output.say(f"\n{title}:")
            output.table((), [(f"{error.count}x", error.subject, error.code, error.message) for error in errors])
    _faults("Earlier boots", verdict.earlier, undated)


def _summarize(verdict: logs.HostVerdict) -> str:
    if verdict.reason:
        return verdict.reason
    if any(error.culprit is not Culprit.JOB for error in verdict.job_errors):
        return "no fault stands, but an error may have ended a job that did nothing wrong"
    return "only jobs had errors" if verdict.job_errors else "no fault since the last boot"


def _faults(title: str, faults: Sequence[Fault], undated: datetime) -> None:
    if faults:
        output.say(f"\n{title}:")
    for fault in faults:
        facts = [(fault.severity.value, fault.message), ("fault", f"{fault.subject} {fault.code}")]
        facts.append(("remedy", fault.remedy))
        if fault.since != undated:
            facts.append(("since", output.when(fault.since)))
        if fault is not faults[0]:
            output.say()
        output.table((), [*facts, *(("line", line) for line in fault.evidence.splitlines()[:3])])
