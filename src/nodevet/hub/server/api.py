"""The JSON API."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from nodevet.api.fleet import FleetStatus, OperatorRequest
from nodevet.config.units import parse_time
from nodevet.errors import BadInput
from nodevet.hub import cliques, history, status
from nodevet.hub.core import COMMANDS
from nodevet.hub.privacy import public_history
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.server import http
from nodevet.model import one_line


async def _status(request: Request) -> Response:
    hub, query = http.hub_for_reader(request), request.query_params
    names = status.select(hub.view, query["hosts"]) if query.get("hosts") else None
    guest = http.principal(request).guest
    summary = status.summary(hub.store, hub.view, hub.options, names, guest=guest)
    if query.get("nodes") in ("false", "0"):
        return http.json(summary)
    nodes = [hub.view[NODES][name] for name in sorted(names or hub.view[NODES])]
    return StreamingResponse(_with_nodes(summary, nodes, guest=guest), media_type="application/json")


async def _with_nodes(summary: FleetStatus, nodes: Sequence[NodeRecord], *, guest: bool) -> AsyncIterator[bytes]:
    """In pieces: a large fleet is tens of megabytes. `nodes` is the summary's last key."""
    yield msgspec.json.encode(summary).removesuffix(b"]}")
    for start in range(0, len(nodes), 100):
        shown = [status.node_status(node, guest=guest) for node in nodes[start : start + 100]]
        yield b"," * bool(start) + msgspec.json.encode(shown)[1:-1]
        await asyncio.sleep(0)
    yield b"]}"


async def _history(request: Request) -> Response:
    hub, query = http.hub_for_reader(request), request.query_params
    since, until = (parse_time(query[key], hub.store.now()) if query.get(key) else None for key in ("since", "until"))
    if since and until and since > until:
        raise BadInput("since is later than until")
    names, after = status.select_for_history(hub.view, query.get("hosts", "")), query.get("after", "")
    page = await hub.store.read(partial(history.read_page, nodes=names, since=since, until=until, after=after))
    principal = http.principal(request)
    return http.json(public_history(page, principal.name) if principal.guest else page)


async def _lemons(request: Request) -> Response:
    return http.json(await http.hub_for_reader(request).ranker.ranking())


async def _cliques(request: Request) -> Response:
    return http.json(cliques.list_cliques(http.hub_for_reader(request).view))


async def _welcome(request: Request) -> Response:
    http.principal(request).require_node(node := one_line(request.query_params.get("node", "")).lower())
    return http.json({"schema": 1, "node": node})


async def _command(verb: str, request: Request) -> Response:
    (principal := http.principal(request)).require_operator()
    command = await http.read_body(request, OperatorRequest)
    return http.json(await http.hub_of(request).command(verb, command, await principal.display_name()))


ROUTES = [
    Route("/api/v1/status", _status),
    Route("/api/v1/history", _history),
    Route("/api/v1/lemons", _lemons),
    Route("/api/v1/cliques", _cliques),
    Route("/api/v1/welcome", _welcome),
    *(Route(f"/api/v1/{verb}", partial(_command, verb), methods=["POST"]) for verb in COMMANDS),
]
