"""The page's routes, and what the page of one node shows."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.fleet import History
from nodevet.errors import NotPermitted, StoreError
from nodevet.hub import cliques, history, status
from nodevet.hub.core import Hub
from nodevet.hub.page import listings, node_measurements, render, signin
from nodevet.hub.page.fleet_spreads import RankedSpreads, SpreadRanker
from nodevet.hub.page.overview import Overview
from nodevet.hub.records import CONNECTIONS, INCIDENTS, NODES, ORDERS, PERMITS
from nodevet.hub.server import http
from nodevet.model import one_line

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_Page = Callable[[Request], Awaitable[Response]]
EVENTS = 100  # in a node's timeline
TIMELINE_TIMEOUT = 2.0  # seconds
SPREADS_WAIT = 0.2  # seconds; spreads that take longer come with a later answer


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
    cursor, facts = await _render_facts(hub, name, await _spreads(request), guest=guest)
    values = {"name": name, "cursor": cursor, "facts": Markup(facts), "cookie": signin.COOKIE in request.cookies}
    return render.page("node.html", 200 if name in hub.view[NODES] else 404, **values)


async def _fleet_changes(request: Request) -> Response:
    (hub, guest), state = signin.authorize(request), request.app.state
    name = "guest_overview" if guest else "overview"
    if not hasattr(state, name):  # a hub that nobody looks at pays nothing
        setattr(state, name, Overview(hub, guest=guest))
    overview: Overview = getattr(state, name)
    overview.show_spreads(await _spreads(request))
    return _changes_response(hub, overview.changes_after(request.query_params.get("after", "")))


async def _node_changes(request: Request) -> Response:
    (hub, guest), after = signin.authorize(request), request.query_params.get("after", "")
    cursor, facts = await _render_facts(hub, _name(request), await _spreads(request), after, guest=guest)
    return _changes_response(hub, {"cursor": cursor, "changes": {"panels": {"facts": facts} if facts else {}}})


def _listing_routes(path: str, make: listings.MakeListing) -> list[Route]:
    """The routes of a page about measurements, and of its changes."""

    @_signed_in
    async def show(request: Request) -> Response:
        (hub, _), fleet = signin.authorize(request), await _spreads(request)
        listing = make(fleet, query := _listing_query(request))
        address = path.format(group=quote(query.group, safe=""))
        return render.page(
            "listing.html",
            200 if listing.found else 404,
            title=listing.title,
            search=listing.search,
            listing=Markup(listing.html),
            cursor=f"{hub.id}-{fleet.version}-{listing.stamp}",
            news=f"/page{address}?{urlencode({'q': query.search, 'page': query.page})}",
            cookie=signin.COOKIE in request.cookies,
        )

    async def changes(request: Request) -> Response:
        (hub, _), fleet = signin.authorize(request), await _spreads(request)
        version, _, stamp = request.query_params.get("after", "").rpartition("-")
        panels = {}
        if version != (latest := f"{hub.id}-{fleet.version}"):
            listing = make(fleet, _listing_query(request))
            panels = {} if listing.stamp == stamp else {"listing": listing.html}
            stamp = listing.stamp
        return _changes_response(hub, {"cursor": f"{latest}-{stamp}", "changes": {"panels": panels}})

    return [Route(path, show), Route(f"/page{path}", changes)]


def _listing_query(request: Request) -> listings.ListingQuery:
    search, page = (one_line(request.query_params.get(key, ""), 200) for key in ("q", "page"))
    return listings.ListingQuery(one_line(request.path_params.get("group", ""), 64), search, page)


async def _spreads(request: Request) -> RankedSpreads:
    if not hasattr(state := request.app.state, "spread_ranker"):
        state.spread_ranker = SpreadRanker(http.hub_of(request).measurements)
    ranker: SpreadRanker = state.spread_ranker
    return await ranker.latest(SPREADS_WAIT)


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


async def _render_facts(
    hub: Hub, name: str, fleet: RankedSpreads, cursor: str = "", *, guest: bool = False
) -> tuple[str, str]:
    """Returns a cursor and the node's HTML. The HTML is empty if `cursor` shows that the viewer has it."""
    view = hub.view
    node, permit = view[NODES].get(name), view[PERMITS].get(name)
    incidents = [(each, len(each.nodes)) for each in view[INCIDENTS].values() if name in each.nodes]
    # Each new event comes with a change to one of these.
    conn, orders = view[CONNECTIONS].get(name), view[ORDERS].get(name)
    subjects = node_measurements.list_by_subject(measured := hub.measurements.of_node(name), fleet)
    agreements = [(each.id, each.agreed_by, size) for each, size in incidents]
    shown = node, permit, conn, orders, agreements, subjects, len(measured)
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
        subjects=subjects,
        measured=len(measured),
        timeline=status.public_history(timeline, "") if timeline and guest else timeline,
    )


ROUTES = [
    Route("/", _overview),
    Route("/nodes/{name}", _node),
    Route("/page/news", _fleet_changes),
    Route("/page/news/{name}", _node_changes),
    *_listing_routes("/measurements", listings.list_spreads),
    *_listing_routes("/measurements/{group}", listings.show_spread),
    *_listing_routes("/outliers", listings.list_outliers),
    Route("/page/static/{name}", _asset),
    Route("/sign-in", signin.sign_in, methods=["POST"]),
    Route("/sign-out", signin.sign_out, methods=["POST"]),
]
