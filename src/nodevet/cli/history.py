from datetime import datetime

import click

from nodevet.api.client import Client
from nodevet.cli import options, output
from nodevet.errors import BadInput


@click.command()
@options.past
@options.as_json
@options.with_client
def history(client: Client, since: datetime | None, until: datetime | None, as_json: bool) -> None:
    """List past events, oldest first."""
    if since and until and since > until:
        raise BadInput(f"--since ({output.when(since)}) is later than --until ({output.when(until)})")
    events = list(client.history(since, until))
    if as_json:
        output.json({"schema": 1, "events": events})
    elif events:
        output.table(("TIME", "EVENT", "WHAT"), [output.event_row(event) for event in events])
    else:
        click.echo("no events in that time", err=True)
