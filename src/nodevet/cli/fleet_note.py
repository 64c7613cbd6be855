"""`nodevet fleet note`, and the notes that other commands show beside their nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import asdict

from nodevet.api.fleet import NoteGroup, NoteRequest
from nodevet.api.hub_client import HubClient, NoSuchRoute
from nodevet.cli import options, output
from nodevet.cli.fleet_output import LONGEST_LINE, describe_note, note_lines, show_receipt
from nodevet.cli.hub_options import with_hub
from nodevet.config.hosts import expand, fold
from nodevet.errors import BadInput, NotPermitted
from nodevet.model import one_line

LONGEST_QUERY = 2000  # characters of a host list in an address


def fetch_notes(client: HubClient, names: Iterable[str]) -> Sequence[NoteGroup]:
    """Returns the notes of these nodes, oldest first. A guest, or a hub of 0.1.0, gives none."""
    if not (wanted := set(names) - {""}):
        return ()
    try:
        if len(hosts := fold(wanted)) <= LONGEST_QUERY:
            return client.notes(hosts, strict=False).notes
        groups = client.notes().notes
    except (NotPermitted, NoSuchRoute):
        return ()
    found = ((each, wanted.intersection(expand(each.hosts))) for each in groups)
    return [NoteGroup(text=g.text, by=g.by, time=g.time, count=len(on), hosts=fold(on)) for g, on in found if on]


def show_notes(client: HubClient, names: Iterable[str]) -> None:
    """Prints the newest few notes of these nodes, below a command's own output."""
    if lines := note_lines(fetch_notes(client, names)[::-1]):
        output.say("\n".join(["", *lines]))


def json_with_notes(client: HubClient, answer: Struct, names: Iterable[str]) -> dict[str, Any]:
    """A command's JSON, with `notes` added: those of the nodes that it names."""
    return asdict(answer) | {"notes": fetch_notes(client, names)}


@click.command()
@click.argument("hosts")
@click.argument("text", required=False)
@click.option("--remove", metavar="WORDS", help="Remove the notes that have these whole words, such as a ticket's id.")
@click.option("--remove-all", is_flag=True, help="Remove every note of HOSTS.")
@options.as_json
@with_hub
def note(client: HubClient, hosts: str, text: str | None, remove: str | None, remove_all: bool, as_json: bool) -> int:
    """Keep a note or a ticket with HOSTS. Without TEXT, list their notes."""
    hosts = _printable(hosts, "HOSTS")
    if text is not None or remove is not None or remove_all:
        text, remove = _printable(text, "a note's text"), _printable(remove, "--remove")
        request = NoteRequest(hosts=hosts, text=text, remove=remove, remove_all=remove_all)
        return show_receipt(client.change_notes(request), as_json)
    answer = client.notes(hosts)
    output.result(answer, (describe_note(each, each.hosts) for each in answer.notes), as_json)
    if not (answer.notes or as_json):
        click.echo("those nodes have no notes", err=True)
    return 0


def _printable(text: str | None, what: str) -> str:
    """The text on one line. An empty one, as from a shell variable that is not set, must not mean "all"."""
    given = (text or "").encode(errors="surrogateescape").decode(errors="surrogateescape")  # UTF-8 in an ASCII locale
    line = one_line(given, LONGEST_LINE)
    if text is not None and not line:
        raise BadInput(f"{what} must not be blank")
    return line


COMMANDS: tuple[click.Command, ...] = (note,)
