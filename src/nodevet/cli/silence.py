from datetime import datetime

import click

from nodevet.api.client import Client
from nodevet.cli import options, output


@click.command()
@click.argument("check")
@options.only_faults
@options.period
@options.reason
@options.as_json
@options.with_client
def silence(
    client: Client, check: str, code: str, subject: str, until: datetime | None, reason: str, as_json: bool
) -> None:
    """Ignore a check, or some of its faults, for a time.

    It still runs, and its faults are still shown, but they stop no work.
    """
    output.change(client.silence(check, until, reason=reason, code=code, subject=subject), as_json)
