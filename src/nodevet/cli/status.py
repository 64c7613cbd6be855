import click

from nodevet.api.client import Client, may_start
from nodevet.cli import options, output


@click.command()
@options.as_json
@options.with_client
def status(client: Client, as_json: bool) -> int:
    """Show the verdict: why, since when, and what would clear it."""
    verdict = client.verdict()
    output.verdict(verdict, as_json)
    return 0 if may_start(verdict) else 1
