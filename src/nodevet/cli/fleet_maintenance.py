"""`nodevet fleet maintenance`, whose `--wait` takes a duration or stands alone."""

from collections.abc import Iterator
from datetime import datetime

import click

from nodevet.api import job_waiting
from nodevet.api.fleet import OperatorRequest
from nodevet.api.hub_client import HubClient
from nodevet.cli import fleet_output, options, waiting
from nodevet.cli.hub_options import seconds_until, with_hub
from nodevet.config import Duration

JOBS = "jobs"  # the value that a bare `--wait` is given
_WAIT = options.Parsed("duration", lambda text: JOBS if text == JOBS else Duration.parse(text))


class _BareWaitCommand(click.Command):
    """Lets `--wait` stand alone. As an option with an optional value, it would swallow HOSTS."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._complete_bare_waits(args)))

    def _complete_bare_waits(self, args: list[str]) -> Iterator[str]:
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        left = list(args)
        while left and left[0] != "--":
            word = left.pop(0)
            if word == "--wait" and not (left and _is_duration(left[0])):
                yield f"--wait={JOBS}"
                continue
            yield word
            if word in valued and left:
                yield left.pop(0)
        yield from left


def _is_duration(word: str) -> bool:
    """Whether the word is meant as one. A mistyped duration then gets its own error, and is not taken for HOSTS."""
    number = word.strip().rstrip("abcdefghijklmnopqrstuvwxyz").replace(".", "", 1)
    try:
        return number.isdecimal() or Duration.parse(word) >= 0
    except ValueError:
        return False


@click.command(cls=_BareWaitCommand)
@click.argument("hosts")
@options.period
@click.option("--reason", required=True, help="For each node's history.")
@click.option(
    "--wait",
    "waits",
    type=_WAIT,
    multiple=True,
    metavar="[DURATION]",
    help="Alone: return only when the last job has ended. With a duration: for the nodes' answers. Default: 10s.",
)
@options.as_json
@with_hub
def maintenance(
    client: HubClient, hosts: str, until: datetime | None, reason: str, waits: tuple[float | str, ...], as_json: bool
) -> int:
    """Take HOSTS for planned work, and say how many jobs still run. With --end, list those that don't return.

    With a bare --wait, the exit status is 0 only if no job is left on any node. It is 1 if a maintenance ends first or
    keeps no job out, and 3 if a node's jobs can't be counted for 2m, or for --timeout.
    """
    seconds = seconds_until(until)
    if JOBS in waits and not seconds:
        raise click.UsageError(waiting.NOTHING_TO_WAIT_FOR)
    answers_within = next((float(each) for each in reversed(waits) if each != JOBS), 10.0)
    request = OperatorRequest(hosts=hosts, seconds=seconds, reason=reason, wait=answers_within)
    receipt = client.command("maintenance", request)
    if seconds:
        receipt = job_waiting.with_job_counts(receipt)
    if JOBS not in waits:
        return fleet_output.show_receipt(receipt, as_json)
    with waiting.progress() as show:
        patience = waiting.patience()
        receipt = job_waiting.wait_for_fleet(client, receipt, patience, lambda now: show(fleet_output.job_lines(now)))
    refused = fleet_output.show_receipt(receipt, as_json)
    return refused or waiting.exit_status(receipt.jobs or (), ended=bool(receipt.ended))
