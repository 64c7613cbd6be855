"""`nodevet fleet`: the commands that talk to a hub."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from nodevet.api.fleet import OperatorRequest
from nodevet.api.hub_client import HubClient
from nodevet.cli import fleet_inventory, fleet_note, fleet_report, options, output
from nodevet.cli.fleet_maintenance import maintenance
from nodevet.cli.fleet_note import fetch_notes, json_with_notes, show_notes
from nodevet.cli.fleet_output import show_receipt
from nodevet.cli.fleet_status import only_nodes, status
from nodevet.cli.fleet_test import test
from nodevet.cli.hub_options import seconds_until, with_hub
from nodevet.config.hosts import expand
from nodevet.model import one_line

_hosts = click.argument("hosts")
_reason = click.option("--reason", required=True, help="For each node's history.")
_wait = click.option("--wait", type=options.DURATION, default="10s", help="For the nodes' answers. Default: 10s.")


def _sent_to_hub(build: Callable[..., OperatorRequest]) -> options.Command:
    """Makes a command that sends the request from `build` under that function's name, and prints the receipt."""

    @options.as_json
    @with_hub
    @functools.wraps(build)
    def send(client: HubClient, as_json: bool, **arguments: Any) -> int:
        return show_receipt(client.command(build.__name__, build(**arguments)), as_json)

    return send


@click.group()
def fleet() -> None:
    """Ask the hub about the whole fleet, and steer it.

    HOSTS is a host list such as gpu[001-064], or @all, or @incident-7.
    """


@fleet.command()
@only_nodes
@options.past
@options.as_json
@with_hub
def history(
    client: HubClient, nodes: tuple[str, ...], since: datetime | None, until: datetime | None, as_json: bool
) -> None:
    """List past events, oldest first."""
    events = list(client.history(hosts := ",".join(nodes), since, until))
    names = {event.node for event in events}.union(() if hosts.strip().startswith("@") else expand(hosts))
    if as_json:
        output.json({"schema": 1, "events": events, "notes": fetch_notes(client, names)})
        return
    if events:
        rows = [(time, event.node or "-", *rest) for event in events for time, *rest in [output.event_row(event)]]
        output.table(("TIME", "NODE", "EVENT", "WHAT"), rows)
    else:
        click.echo("no events of those nodes in that time" if nodes else "no events in that time", err=True)
    show_notes(client, names)


@fleet.command()
@options.as_json
@with_hub
def lemons(client: HubClient, as_json: bool) -> None:
    """Rank the nodes that keep failing, and say why. It only advises."""
    answer = client.lemons()
    names = [each.node for each in answer.lemons]
    if as_json:
        output.json(json_with_notes(client, answer, names))
    elif answer.lemons:
        rows = [(each.node, f"{each.score:.1f}", "; ".join(each.reasons)) for each in answer.lemons]
        output.table(("NODE", "SCORE", "WHY"), rows)
        show_notes(client, names)
    else:
        click.echo(f"no node stands out in the last {answer.days} days", err=True)


@fleet.command()
@options.as_json
@with_hub
def cliques(client: HubClient, as_json: bool) -> None:
    """List the NVLink cliques, how much of each is usable, and any node that differs from its peers."""
    answer = client.cliques()
    names = [name for hosts in (answer.unattached, *(each.hosts for each in answer.cliques)) for name in expand(hosts)]
    if as_json:
        output.json(json_with_notes(client, answer, names))
    elif answer.cliques:
        rows = [(f"{each.usable} of {each.members}", f"{each.hosts} ({each.name})") for each in answer.cliques]
        output.table(("USABLE", "NODES AND CLIQUE"), rows)
        lines = [f"{node} differs: {how}" for each in answer.cliques for node, how in each.odd.items()]
        for line in lines + [f"In no clique: {answer.unattached}"] * bool(answer.unattached):
            output.say(one_line(line, 2000))
        show_notes(client, names)
    else:
        click.echo("no node is in an NVLink clique", err=True)


@fleet.command()
@_hosts
@click.argument("check")
@options.only_faults
@options.period
@_reason
@_wait
@_sent_to_hub
def silence(
    hosts: str, check: str, code: str, subject: str, until: datetime | None, reason: str, wait: float
) -> OperatorRequest:
    """Ignore a check on HOSTS, or some of its faults, for a time, so that they stop no work."""
    seconds = seconds_until(until)
    return OperatorRequest(
        hosts=hosts, words=(check,), code=code, subject=subject, seconds=seconds, reason=reason, wait=float(wait)
    )


@fleet.command()
@_hosts
@click.argument("matching", nargs=-1, metavar="[CHECK] [SUBJECT] [CODE]")
@click.option("--all", "everything", is_flag=True, help="Clear every open fault.")
@click.option("--forget", is_flag=True, help="Also accept that a missing GPU, port or link is gone.")
@click.option("--verify", is_flag=True, help="It was mended: keep the faults until the node has passed its tests.")
@_reason
@_wait
@_sent_to_hub
def clear(
    hosts: str, matching: tuple[str, ...], everything: bool, forget: bool, verify: bool, reason: str, wait: float
) -> OperatorRequest:
    """Clear the faults on HOSTS that match every word given. What is still broken opens again."""
    return OperatorRequest(
        hosts=hosts, words=matching, all=everything, forget=forget, verify=verify, reason=reason, wait=float(wait)
    )


for command in (status, maintenance, test, *fleet_inventory.COMMANDS, *fleet_note.COMMANDS, *fleet_report.COMMANDS):
    fleet.add_command(command)


@fleet.command()
@options.reason
@_sent_to_hub
def pause(reason: str) -> OperatorRequest:
    """Stop all evictions, resets, reboots and tests of idle nodes. Bad nodes still take no new work."""
    return OperatorRequest(reason=reason)


@fleet.command()
@options.reason
@_sent_to_hub
def resume(reason: str) -> OperatorRequest:
    """End a pause."""
    return OperatorRequest(reason=reason)


@fleet.command()
@click.argument("incident", type=int)
@options.reason
@_sent_to_hub
def agree(incident: int, reason: str) -> OperatorRequest:
    """Let the nodes of an incident go out of service past max_out, and have permits within the usual limits."""
    return OperatorRequest(incident=incident, reason=reason)


@fleet.command()
@_hosts
@options.reason
@_sent_to_hub
def forget(hosts: str, reason: str) -> OperatorRequest:
    """Take retired nodes out of the fleet. Their history and their notes stay."""
    return OperatorRequest(hosts=hosts, reason=reason)
