from datetime import datetime

import click

from nodevet.api.client import Client
from nodevet.cli import options, output


@click.command()
@click.argument("check")
@options.period
@options.reason
@options.as_json
@options.with_client
def silence(client: Client, check: str, until: datetime | None, reason: str, as_json: bool) -> None:
    """Ignore a check for a time.

    It still runs, and its faults are still shown, but they stop no work.
    """
    output.change(client.silence(check, until, reason=reason), as_json)
