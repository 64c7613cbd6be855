"""The page's routes, and what the page of one node shows."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

import msgspec
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.fleet import History
from nodevet.errors import NotPermitted, StoreError
from nodevet.hub import cliques, history, status
from nodevet.hub.core import Hub
from nodevet.hub.page import render, signin
from nodevet.hub.page.overview import Overview
from nodevet.hub.records import CONNECTIONS, INCIDENTS, NODES, ORDERS, PERMITS
from nodevet.hub.server import http
from nodevet.model import one_line

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_Page = Callable[[Request], Awaitable[Response]]
EVENTS = 100  # in a node's timeline
TIMELINE_TIMEOUT = 2.0  # seconds


def _signed_in(show: _Page) -> _Page:
    @wraps(show)
    async def guarded(request: Request) -> Response:
        try:
            return await show(request)
        except NotPermitted as error:
            return signin.form(request.scope["path"], str(error) if signin.COOKIE in request.cookies else "")

    return guarded


@_signed_in
async def _overview(request: Request) -> Response:
    signin.authorize(request)
    return render.page("overview.html", cookie=signin.COOKIE in request.cookies)


@_signed_in
async def _node(request: Request) -> Response:
    (hub, guest), name = signin.authorize(request), _name(request)
    cursor, facts = await _render_facts(hub, name, guest=guest)
    values = {"name": name, "cursor": cursor, "facts": Markup(facts), "cookie": signin.COOKIE in request.cookies}
    return render.page("node.html", 200 if name in hub.view[NODES] else 404, **values)


async def _fleet_changes(request: Request) -> Response:
    (hub, guest), state = signin.authorize(request), request.app.state
    name = "guest_overview" if guest else "overview"
    if not hasattr(state, name):  # a hub that nobody looks at pays nothing
        setattr(state, name, Overview(hub, guest=guest))
    return _changes_response(hub, getattr(state, name).changes_after(request.query_params.get("after", "")))


async def _node_changes(request: Request) -> Response:
    (hub, guest), after = signin.authorize(request), request.query_params.get("after", "")
    cursor, facts = await _render_facts(hub, _name(request), after, guest=guest)
    return _changes_response(hub, {"cursor": cursor, "changes": {"panels": {"facts": facts} if facts else {}}})


async def _asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in render.ASSETS:
        return Response(status_code=404)
    headers = render.HEADERS | {"cache-control": "max-age=86400"}
    return Response(render.ASSETS[name], 200, headers, _TYPES.get(name.rpartition(".")[2]))


def _name(request: Request) -> str:
    return one_line(request.path_params["name"], 253).lower()


def _changes_response(hub: Hub, changes: dict[str, Any]) -> Response:
    response = http.json(changes | {"now": hub.store.now().timestamp(), "trouble": hub.store.trouble})
    response.headers.update(render.HEADERS)
    return response


async def _render_facts(hub: Hub, name: str, cursor: str = "", *, guest: bool = False) -> tuple[str, str]:
    """Returns a cursor and the node's HTML. The HTML is empty if `cursor` shows that the viewer has it."""
    view = hub.view
    node, permit = view[NODES].get(name), view[PERMITS].get(name)
    incidents = [(each, len(each.nodes)) for each in view[INCIDENTS].values() if name in each.nodes]
    # Each new event comes with a change to one of these.
    conn, orders = view[CONNECTIONS].get(name), view[ORDERS].get(name)
    shown = node, permit, conn, orders, [(each.id, each.agreed_by, size) for each, size in incidents]
    if (stamp := str(zlib.crc32(msgspec.json.encode(shown)))) == cursor:
        return stamp, ""
    clique = node and cliques.clique_of(view, name)
    timeline: History | None = None
    try:
        async with asyncio.timeout(TIMELINE_TIMEOUT):
            query = partial(history.read_page, nodes=[name], limit=EVENTS, newest_first=True, jobs=False)
            timeline = await hub.store.read(query)
    except (StoreError, TimeoutError):
        stamp = ""
    return stamp, render.TEMPLATES.get_template("facts.html").render(
        name=name,
        node=node and status.node_status(node, guest=guest),
        clique=clique,
        permit=permit,
        incidents=incidents,
        timeline=status.public_history(timeline, "") if timeline and guest else timeline,
    )


ROUTES = [
    Route("/", _overview),
    Route("/nodes/{name}", _node),
    Route("/page/news", _fleet_changes),
    Route("/page/news/{name}", _node_changes),
    Route("/page/static/{name}", _asset),
    Route("/sign-in", signin.sign_in, methods=["POST"]),
    Route("/sign-out", signin.sign_out, methods=["POST"]),
]
