"""`nodevet fleet diff` and `nodevet fleet gpu`."""

from collections.abc import Iterator

import click

from nodevet.api.hub_client import HubClient
from nodevet.api.insights import Difference, Differences, GpuHistories, GpuHistory, describe_difference
from nodevet.cli import options, output
from nodevet.cli.fleet_note import json_with_notes, show_notes
from nodevet.cli.fleet_output import LONGEST_LINE
from nodevet.cli.hub_options import with_hub
from nodevet.config.hosts import expand
from nodevet.model import one_line
from nodevet.model.facts import FEWEST_PEERS
from nodevet.model.text import counted

VALUES_SHOWN = 10  # of one fact


@click.command()
@click.argument("hosts", default="")
@options.as_json
@with_hub
def diff(client: HubClient, hosts: str, as_json: bool) -> None:
    """Show where a few nodes differ from their peers.

    It compares drivers, kernels, firmware, device counts, link rates, and nodevet's version and configuration. Peers
    are all nodes of the fleet with the same hardware. With HOSTS, it shows only what concerns those nodes.
    """
    answer = client.get("diff", Differences, hosts=hosts)
    named = expand(answer.hosts)
    if as_json:
        output.json(json_with_notes(client, answer, named))
        return
    for line in _diff_lines(answer):
        output.say(line)
    show_notes(client, named)


def _diff_lines(answer: Differences) -> Iterator[str]:
    if not answer.groups:
        yield "the hub knows no nodes yet"
    for group in answer.groups:
        found = [each for each in answer.differences if each.hardware == group.hardware]
        yield _safe(f"{group.hardware} ({counted(group.count, 'node')})")
        for difference in found:
            yield from (f"  {_safe(line)}" for line in _difference_lines(difference))
        if group.count < FEWEST_PEERS and not found:
            yield "  " + _safe(f"too few peers to compare: {group.hosts}")
        elif not found:
            yield "  " + _safe(f"no differences: {group.hosts}")
    if answer.silent:
        yield _safe(f"Silent, so their facts may be old: {answer.silent}")
    if answer.without_facts:
        yield _safe(f"Compared only by GPUs, driver and version, as their agents tell no more: {answer.without_facts}")


def _difference_lines(difference: Difference) -> Iterator[str]:
    fact, expected, shown = difference.fact, difference.expected, difference.values[:VALUES_SHOWN]
    if not expected:
        yield f"{fact}: {difference.undecided}, so none is called wrong"
    for value in shown:
        if expected:
            yield f"{value.hosts}  {describe_difference(fact, value.value, expected)}"
        else:
            yield f"- {value.value} on {counted(value.count, 'node')}{value.hosts and ': '}{value.hosts}"
        yield from (f"- on {hosts}, {devices}" for devices, hosts in list(value.devices.items())[:VALUES_SHOWN])
        if len(value.devices) > VALUES_SHOWN:
            yield "- and other devices; --json lists all"
    if more := len(difference.values) - len(shown):
        yield f"{fact} has {counted(more, 'more value')}; --json lists all"


@click.command()
@click.argument("serial", default="")
@options.as_json
@with_hub
def gpu(client: HubClient, serial: str, as_json: bool) -> None:
    """Show where a GPU has been, and its faults there. SERIAL is its serial number or its UUID.

    Without SERIAL, list the GPUs that have come back into the fleet with a bad past. It only advises.
    """
    answer = client.get("gpus", GpuHistories, serial=serial)
    nodes = [each.node for each in answer.gpus if each.node]
    if as_json:
        output.json(json_with_notes(client, answer, nodes))
        return
    if serial.strip():
        for number, each in enumerate(answer.gpus):
            if number:
                output.say()
            _show_history(each)
    elif answer.gpus:
        rows = [(g.name, g.node, g.stays[-1].subject, output.when(g.stays[-1].since), g.past) for g in answer.gpus]
        output.table(("GPU", "NODE", "SLOT", "SINCE", "IT HAD"), rows)
    else:
        click.echo("no GPU with a bad past has come back", err=True)
    show_notes(client, nodes)


def _show_history(gpu: GpuHistory) -> None:
    where = f"is in {gpu.node}" if gpu.node else "is in no node now"
    what = ", ".join(filter(None, (gpu.product, gpu.serial and gpu.uuid)))
    past = f"{'came back with a bad past' if gpu.returned else 'has had'}: {gpu.past}" if gpu.past else ""
    output.say(_safe(f"GPU {gpu.name}{what and f' ({what})'} {where}"))
    output.say(_safe(f"It {past or 'has had no critical fault'}"))
    output.table(("TIME", "NODE", "EVENT", "WHAT"), list(_history_rows(gpu)))


def _history_rows(gpu: GpuHistory) -> Iterator[tuple[str, str, str, str]]:
    """Each stay with its faults. A fault may have begun before the hub heard of the stay."""
    untold = list(gpu.faults)
    for number, stay in enumerate(gpu.stays):
        later = [each.since for each in gpu.stays[number + 1 :] if each.node == stay.node]
        yield output.when(stay.since), stay.node, "seen", stay.subject
        for fault in [f for f in untold if f.node == stay.node and not (later and f.time >= later[0])]:
            untold.remove(fault)
            yield output.when(fault.time), fault.node, fault.severity, f"{fault.code}: {fault.message}"
        if stay.until:
            yield output.when(stay.until), stay.node, "left", stay.subject


def _safe(line: str) -> str:
    return one_line(line, LONGEST_LINE)


COMMANDS: tuple[click.Command, ...] = (diff, gpu)
