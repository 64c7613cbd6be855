from datetime import UTC, datetime, timedelta

import click

from nodevet.api.client import Client
from nodevet.cli import options, output
from nodevet.errors import BadInput


@click.command()
@click.argument("check")
@click.option("--for", "span", type=options.DURATION, help="Such as 30m or 2d.")
@click.option("--until", type=options.FUTURE, help="Such as '2026-03-02 11:00'.")
@click.option("--end", is_flag=True, help="End the silence now.")
@click.option("--reason", default="", help="For the history.")
@options.as_json
@options.with_client
def silence(
    client: Client, check: str, span: float | None, until: datetime | None, end: bool, reason: str, as_json: bool
) -> None:
    """Ignore a check for a time.

    It still runs, and its faults are still shown, but they stop no work.
    """
    if [span is not None, until is not None, end].count(True) != 1:
        raise click.UsageError("give one of --for, --until and --end")
    if until and until <= datetime.now(UTC):
        raise BadInput(f"{output.when(until)} has passed; to end a silence, use --end")
    until = datetime.now(UTC) + timedelta(seconds=span) if span else until
    output.change(client.silence(check, until, reason=reason), as_json)
