"""What `maintenance` and `fleet maintenance` share: how `--wait` shows its progress, and how it ends."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import click

from nodevet.api.job_waiting import PATIENCE
from nodevet.model import JobCount, JobCountState, one_line

NOTHING_TO_WAIT_FOR = "--wait waits for the jobs when a maintenance begins; it can't go with --end"


def patience() -> float:
    """The seconds for which `--wait` puts up with an unknown count: the command's `--timeout`, if it was given."""
    return float(click.get_current_context().params["timeout"] or PATIENCE)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Iterable[str]], None]]:
    """Yields a function that tells on standard error what the command waits for, whenever that changes."""
    shown: list[str] = []

    def show(lines: Iterable[str]) -> None:
        now = [one_line(line, 2000) for line in lines]
        for line in (line for line in now if line not in shown):
            click.echo(f"waiting: {line}", err=True)
        shown[:] = now

    try:
        yield show
    except KeyboardInterrupt:
        click.echo("nodevet: stopped waiting; the maintenance goes on", err=True)
        raise


def exit_status(counts: Iterable[JobCount], ended: bool) -> int:
    """The status of `--wait`. Unless that is 0, it also says why on standard error."""
    states = {each.state for each in counts} - {JobCountState.IDLE}
    if states - {JobCountState.ADMITTING}:
        status, why = 3, "cannot tell whether the last job has ended"
    elif states:
        status, why = 1, "new jobs are not kept out, so there is no last job to wait for"
    elif ended:
        status, why = 1, "the maintenance ended during the wait, so jobs may be running"
    else:
        return 0
    click.echo(f"nodevet: {why}", err=True)
    return status
