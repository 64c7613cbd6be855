from datetime import datetime

import click
from msgspec.structs import replace

from nodevet.api import job_waiting
from nodevet.api.client import Client
from nodevet.cli import options, output, waiting


@click.command()
@options.period
@options.reason
@click.option("--wait", is_flag=True, help="Return only when the last job has ended.")
@options.as_json
@options.with_client
def maintenance(client: Client, until: datetime | None, reason: str, wait: bool, as_json: bool) -> int:
    """Take the node for planned work, such as a driver upgrade.

    No work starts and no fault opens. When this returns, the agent has let go of the GPUs; it says how many jobs still
    run. At the end, the node stays pending until every quick check has reported.

    With --wait, the exit status is 0 only if no job is left. It is 1 if the maintenance ends first or keeps no job out,
    and 3 if the jobs can't be counted for 2m, or for --timeout.
    """
    if wait and not until:
        raise click.UsageError(waiting.NOTHING_TO_WAIT_FOR)
    change = client.maintenance(until, reason=reason)
    with waiting.progress() as show:
        verdict = job_waiting.await_first_count(client, change.verdict)
        if wait:
            patience = waiting.patience()
            verdict = job_waiting.wait_for_node(client, verdict, patience, lambda jobs: show([jobs.sentence]))
    jobs = job_waiting.find_job_count(verdict)
    output.change(replace(change, verdict=replace(verdict, jobs=jobs)), as_json)
    return waiting.exit_status([jobs] if jobs else [], ended=not jobs) if wait else 0
