"""`nodevet fleet test`."""

import click

from nodevet.api.fleet_tests import RunRequest
from nodevet.api.hub_client import HubClient
from nodevet.api.node_count import NodeCount
from nodevet.cli import options, waiting
from nodevet.cli.hub_options import with_hub


@click.command()
@click.argument("hosts")
@click.option(
    "--for", "seconds", type=options.DURATION, help="A burn-in: test round after round for this long, such as 2h."
)
@click.option(
    "--at-once",
    type=options.Parsed("count", NodeCount.parse),
    metavar="N|N%",
    help="Hold at most so many nodes, or this share of HOSTS, at a time. Default: all.",
)
@options.test_names
@click.option("--reason", default="", help="For each node's history.")
@options.as_json
@with_hub
def test(
    client: HubClient,
    hosts: str,
    seconds: float | None,
    at_once: NodeCount | None,
    names: tuple[str, ...],
    reason: str,
    as_json: bool,
) -> int:
    """Load the hardware of HOSTS, and compare the nodes with each other.

    Each node keeps new jobs out, and waits for those that run. A suspect is tested again, and its agent then opens
    the fault. Ctrl-C cancels the tests.

    Exit status: 0, all passed; 1, it found a fault; 3, a node, a GPU or a port could not be tested.
    """
    from nodevet.api.fleet_testing import FleetTestRun
    from nodevet.cli import test_output
    from nodevet.cli.check import interrupted_by_signals

    request = RunRequest(hosts=hosts, checks=names, seconds=float(seconds or 0), reason=reason)
    try:
        with interrupted_by_signals(), test_output.progress_bar() as on_progress:
            report = FleetTestRun(client, request, at_once, waiting.patience(), on_progress).run()
    except KeyboardInterrupt:
        click.echo("nodevet: interrupted; no further node starts, and the tests that were ordered stop", err=True)
        raise
    return test_output.show_report(report, as_json)
