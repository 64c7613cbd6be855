from datetime import datetime

import click

from nodevet.api.client import Client
from nodevet.cli import options, output


@click.command()
@options.period
@options.reason
@options.as_json
@options.with_client
def maintenance(client: Client, until: datetime | None, reason: str, as_json: bool) -> None:
    """Take the node for planned work, such as a driver upgrade.

    No work starts and no fault opens. When this returns, the agent has let go of the GPUs. At the end, the node stays
    pending until every quick check has reported.
    """
    output.change(client.maintenance(until, reason=reason), as_json)
