import click

from nodevet.api.client import Client
from nodevet.cli import options, output


@click.command()
@click.option("--events", is_flag=True, help="Follow events, and not verdicts.")
@click.option("--after", type=click.IntRange(0, 2**63), metavar="ID", help="Follow events, from the one after this.")
@options.as_json
@options.with_client
def watch(client: Client, events: bool, after: int | None, as_json: bool) -> None:
    """Follow the verdict, one line for each change.

    The current verdict comes first. If the agent goes away, it exits with status 3.
    """
    if events or after is not None:
        for event in client.events(after):
            output.result(event, ["  ".join(output.event_row(event))], as_json)
    else:
        for verdict in client.watch():
            (output.json if as_json else output.verdict_line)(verdict)
