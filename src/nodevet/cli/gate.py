import click

from nodevet import policy
from nodevet.api import gate as protocol
from nodevet.api.client import Client
from nodevet.cli import options, output
from nodevet.errors import NoAnswer
from nodevet.model import DEEP


@click.command()
@click.option("--fresh", is_flag=True, help="Run the checks first. --group implies it.")
@options.groups
@click.option("--gpus", metavar="LIST", help="The GPUs that the work will use: indexes, UUIDs or PCI addresses.")
@options.as_json
@options.with_client
def gate(client: Client, fresh: bool, groups: list[str], gpus: str | None, as_json: bool) -> int:
    """Say whether work may start, as the exit status.

    It is quickest with no other options than --endpoint (a socket), --fresh, --group and --gpus.
    """
    timeout = click.get_current_context().params["timeout"] or protocol.fresh_timeout(",".join(groups))
    verdict = client.run(groups=groups, timeout=timeout) if fresh or groups else client.verdict()
    obstacle = policy.obstacle(verdict, None if gpus is None else [gpu for gpu in gpus.split(",") if gpu.strip()])
    if as_json:
        output.json(verdict)
    elif obstacle:
        click.echo(f"nodevet: {verdict.node} is {verdict.state}: {obstacle}", err=True)
    if not obstacle and DEEP in map(str.lower, groups) and (doubt := policy.untested(verdict)):
        raise NoAnswer(doubt)
    return 1 if obstacle else 0
