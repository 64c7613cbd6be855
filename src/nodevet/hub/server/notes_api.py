"""The routes for the notes."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.fleet import NoteRequest, Notes, Receipt
from nodevet.config import hosts
from nodevet.errors import NotPermitted
from nodevet.hub import notes, status
from nodevet.hub.server import http
from nodevet.hub.storage import Transaction, View


def with_notes(request: Request, answer: Struct, names: Iterable[str]) -> dict[str, Any]:
    """The JSON of a route's answer, with `notes` added: those of the nodes that it names. A guest gets none."""
    groups = {} if http.principal(request).guest else notes.group_notes(http.hub_of(request).view, names)
    return asdict(answer) | {"notes": tuple(groups.values())}


def _select_noted(source: View | Transaction, text: str) -> list[str]:
    """Like `status.select`, but it accepts the forgotten nodes that have notes, and `@all` is all that have any."""
    noted = source[notes.NOTES]
    if text.strip().lower() == "@all":
        return sorted(noted)
    if text.strip().startswith("@") or not (names := hosts.expand(text)):
        return status.select(source, text)
    if others := [name for name in names if name not in noted]:
        status.select(source, ",".join(others))  # raises if one is unknown
    return names


async def _list(request: Request) -> Response:
    view, query = http.hub_for_reader(request).view, request.query_params
    if http.principal(request).guest:
        raise NotPermitted("only operators, and those with a reader's token, may read notes")
    text = query.get("hosts") or "@all"
    lenient = query.get("strict") in ("false", "0") and not text.strip().startswith("@")
    names = hosts.expand(text) if lenient else _select_noted(view, text)
    return http.json(Notes(notes=tuple(notes.group_notes(view, names).values())))


async def _change(request: Request) -> Response:
    (principal := http.principal(request)).require_operator()
    body = await http.read_body(request, NoteRequest)
    by = await principal.local.name() if principal.local else principal.name

    def step(tx: Transaction) -> Receipt:
        return notes.change_notes(tx, (status.select if body.text else _select_noted)(tx, body.hosts), body, by)

    return http.json(await http.hub_of(request).store.change(step))


ROUTES = [Route("/api/v1/notes", _list), Route("/api/v1/notes", _change, methods=["POST"])]
