import asyncio
from pathlib import Path

import click

from nodevet.agent import feature_file
from nodevet.agent.once import check_once
from nodevet.api.client import Client, Unreachable
from nodevet.checks.registry import kind_named
from nodevet.cli import options, output, wiring
from nodevet.errors import BadInput, NoAnswer
from nodevet.model import Outcome


@click.command()
@click.option("--nfd", type=options.FILE, metavar="FILE", help="Also write them as a Node Feature Discovery file.")
@options.root
@options.as_json
@options.with_client
def labels(client: Client, nfd: Path | None, root: Path | None, as_json: bool) -> None:
    """Print the node's GPU and NVLink labels.

    It asks the agent. With none running and no --endpoint, or with --root, it asks the GPUs.
    """
    given = click.get_current_context().params
    try:
        found = _ask_gpus(given["config"], root) if root else client.labels()
    except Unreachable:
        if given["endpoint"]:
            raise
        found = _ask_gpus(given["config"], None)
    if nfd:
        try:
            feature_file.write(nfd, found)
        except OSError as error:
            raise BadInput(f"cannot write {nfd}: {error.strerror}") from None
    found = dict(sorted(found.items()))
    output.result(found, (f"{key}={value}" for key, value in found.items()), as_json)


def _ask_gpus(config: Path | None, root: Path | None) -> dict[str, str]:
    loaded = wiring.load(config, root=root)
    checks = {name: check for name, check in loaded.checks.items() if check.kind == "gpu"}
    checks = checks or {"gpu": kind_named("gpu")()}
    verdict = asyncio.run(check_once(loaded.agent, checks))
    found = {key: value for check in checks.values() for key, value in check.labels().items()}
    for result in verdict.checks:
        if result.outcome in (Outcome.UNKNOWN, Outcome.FAIL):
            if not found:  # printing no labels would say that there are no GPUs
                raise NoAnswer(f"cannot ask the GPUs: {result.message}")
            click.echo(f"nodevet: {result.message}", err=True)
    return found
