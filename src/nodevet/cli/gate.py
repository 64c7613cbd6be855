import click

from nodevet import policy
from nodevet.api import gate as protocol
from nodevet.api.client import Client
from nodevet.api.job_gpus import parse_list
from nodevet.cli import options, output
from nodevet.errors import NoAnswer
from nodevet.model import DEEP, Refused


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
    answer = policy.admit(verdict, parse_list(gpus))
    if as_json:
        output.json(verdict)
    elif isinstance(answer, Refused):
        click.echo(f"nodevet: {verdict.node} is {verdict.state}: {answer.reason}", err=True)
    if answer and DEEP in map(str.lower, groups) and (doubt := policy.find_reason_untested(verdict)):
        raise NoAnswer(doubt)
    return 0 if answer else 1
