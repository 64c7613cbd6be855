"""The page's routes."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.errors import NotPermitted
from nodevet.hub.core import Hub
from nodevet.hub.page import node, render, signin
from nodevet.hub.page.overview import Overview
from nodevet.hub.records import NODES
from nodevet.hub.server import http
from nodevet.model import one_line

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_Page = Callable[[Request], Awaitable[Response]]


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
    signin.hub_for_reader(request)
    return render.page("overview.html", cookie=signin.COOKIE in request.cookies)


@_signed_in
async def _node(request: Request) -> Response:
    hub, name = signin.hub_for_reader(request), _name(request)
    cursor, facts = await node.render_facts(hub, name, guest=signin.is_guest(request))
    values = {"name": name, "cursor": cursor, "facts": Markup(facts), "cookie": signin.COOKIE in request.cookies}
    return render.page("node.html", 200 if name in hub.view[NODES] else 404, **values)


async def _fleet_changes(request: Request) -> Response:
    hub, state = signin.hub_for_reader(request), request.app.state
    guest = signin.is_guest(request)
    name = "guest_overview" if guest else "overview"
    if not hasattr(state, name):  # a hub that nobody looks at pays nothing
        setattr(state, name, Overview(hub, guest=guest))
    return _changes_response(hub, getattr(state, name).changes_after(request.query_params.get("after", "")))


async def _node_changes(request: Request) -> Response:
    hub, after = signin.hub_for_reader(request), request.query_params.get("after", "")
    cursor, facts = await node.render_facts(hub, _name(request), after, guest=signin.is_guest(request))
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


ROUTES = [
    Route("/", _overview),
    Route("/nodes/{name}", _node),
    Route("/page/news", _fleet_changes),
    Route("/page/news/{name}", _node_changes),
    Route("/page/static/{name}", _asset),
    Route("/sign-in", signin.sign_in, methods=["POST"]),
    Route("/sign-out", signin.sign_out, methods=["POST"]),
]
