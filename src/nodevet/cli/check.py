import asyncio
import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import click

from nodevet import policy
from nodevet.agent.once import check_once
from nodevet.agent.runner import select
from nodevet.cli import options, output, wiring
from nodevet.errors import NoAnswer
from nodevet.model import ActiveTestReport


@click.command()
@options.groups
@options.root
@options.config
@options.as_json
def check(groups: list[str], root: Path | None, config: Path | None, as_json: bool) -> int:
    """Run the checks once, with no agent.

    Nothing is stored, and neither the boot grace nor `fail_for` is waited out.
    """
    loaded = wiring.load(config, root=root)
    checks = {name: loaded.checks[name] for name in select(loaded.checks, groups=groups)}
    reports: list[ActiveTestReport] = []
    with interrupted_by_signals(), output.progress(list(checks)) as finished:
        verdict = asyncio.run(check_once(loaded.agent, checks, finished, tested=reports.append))
    output.verdict(verdict, as_json, stored=False)
    if policy.may_start(verdict) and reports:
        from nodevet.agent.testing.reporting import find_hidden_doubt

        if doubt := find_hidden_doubt(reports[0], checks):
            raise NoAnswer(doubt)
    return 0 if policy.may_start(verdict) else 1


@contextlib.contextmanager
def interrupted_by_signals() -> Iterator[None]:
    """Has SIGTERM and SIGHUP act like Ctrl-C during the block, so that no script outlives us."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is signal.SIG_DFL]  # `nohup`
    for number in numbers:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _interrupt(*_: object) -> None:
    handler = signal.getsignal(signal.SIGINT)  # asyncio's, which cancels the task. A background job ignores SIGINT
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)
