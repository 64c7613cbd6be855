"""`nodevet fleet report`."""

import sys
from datetime import datetime

import click

from nodevet.api.hub_client import HubClient
from nodevet.api.report import FleetReport, Hours, format_hours, format_share, format_span, to_csv
from nodevet.cli import options, output
from nodevet.cli.hub_options import with_hub
from nodevet.model import format_utc, one_line
from nodevet.model.text import counted


@click.command()
@click.option("--node", "nodes", metavar="HOSTS", multiple=True, help="Only these, such as gpu[001-064].")
@options.past
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print one table for a spreadsheet.")
@with_hub
def report(
    client: HubClient,
    nodes: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show the hours lost by cause, the time to repair, the jobs saved and the worst nodes.

    Without --since, the period is 30 days long.
    """
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    period = {key: time.astimezone().isoformat() for key, time in (("since", since), ("until", until)) if time}
    answer = client.get("report", FleetReport, hosts=",".join(nodes), **period)
    if as_json:
        output.json(answer)
    elif as_csv:
        sys.stdout.buffer.write(to_csv(answer).encode())
    else:
        _show(answer)


def _show(answer: FleetReport) -> None:
    output.say(f"{counted(answer.nodes, 'node')}, from {format_utc(answer.since)} to {format_utc(answer.until)}")
    for caveat in answer.caveats:
        output.say(f"Note: {one_line(caveat)}")
    if not answer.nodes:
        return
    output.say(
        f"Availability: {format_share(answer.availability)} of {format_hours(answer.capacity.node_hours)} node-hours; "
        f"{format_share(answer.availability_without_planned)} without planned work"
    )
    _show_causes(answer)
    repairs, jobs = answer.repairs, answer.jobs
    times = f"; median {format_span(repairs.median_seconds)}, p90 {format_span(repairs.p90_seconds)}" * bool(
        repairs.count
    )
    longest = f", the longest for {format_span(repairs.longest_open_seconds)}" * bool(repairs.open)
    output.say(f"\nTime to repair: {counted(repairs.count, 'repair')}{times}; {repairs.open:,} still open{longest}")
    output.say(
        f"Jobs saved: {jobs.saved:,} ({jobs.turned_away:,} turned away, {jobs.requeued:,} requeued, "
        f"{jobs.evicted:,} evicted, {jobs.handed_back:,} handed back); {jobs.failed:,} failed with a node at fault"
    )
    if answer.worst_nodes:
        output.say("\nWorst nodes, without planned work:")
        rows = [
            (
                each.node,
                *_hours(each),
                counted(each.outages, "outage"),
                each.cause + "".join(f"; note: {note.text}" for note in each.notes),
            )
            for each in answer.worst_nodes
        ]
        output.table(("NODE", "NODE TIME", "GPU TIME", "OUTAGES", "MAIN CAUSE"), rows)


def _show_causes(answer: FleetReport) -> None:
    if not answer.causes:
        output.say("No time was lost.")
        return
    rows = []
    for planned, total in ((False, answer.unplanned), (True, answer.planned)):
        if causes := [each for each in answer.causes if each.planned == planned]:
            rows += [(*_hours(each), counted(each.nodes, "node"), each.cause) for each in causes]
            rows.append((*_hours(total), "", f"= all {'planned' if planned else 'unplanned'}"))
    output.say("\nLost, by cause:")
    output.table(("NODE TIME", "GPU TIME", "ON", "CAUSE"), [*rows, (*_hours(answer.lost), "", "= total")])
    if stranded := answer.lost.stranded_gpu_hours:
        output.say(f"If one bad GPU drains its whole node, as in Slurm, add {format_hours(stranded)} GPU-hours.")


def _hours(hours: Hours) -> tuple[str, str]:
    """Two cells with their units, since a table in a pipe has no heads."""
    return f"{format_hours(hours.node_hours)} node-h", f"{format_hours(hours.gpu_hours)} GPU-h"


COMMANDS: tuple[click.Command, ...] = (report,)
