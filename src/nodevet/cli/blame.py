from datetime import datetime

import click

from nodevet.api.client import Client
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.cli import options, output
from nodevet.errors import BadInput


@click.command()
@click.option("--since", type=options.PAST, required=True, help="When the job began, such as 2h or '2026-03-02 11:00'.")
@click.option("--until", type=options.PAST, help="When it ended. Default: now, and the checks run afresh.")
@click.option("--gpus", metavar="LIST", help="The job's GPUs. Default: all.")
@options.as_json
@options.with_client
def blame(client: Client, since: datetime, until: datetime | None, gpus: str | None, as_json: bool) -> int:
    """Say whether the node or the job was at fault.

    The exit status is 75 if a critical fault overlapped that time, as for `run`.
    """
    if until and since > until:
        raise BadInput(f"--since ({output.when(since)}) is later than --until ({output.when(until)})")
    answer = client.blame(since, until, None if gpus is None else [gpu for gpu in gpus.split(",") if gpu.strip()])
    output.result(answer, [answer.sentence], as_json)
    return NODE_AT_FAULT if answer.faults else 0
