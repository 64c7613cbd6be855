"""The page's routes."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote, urlencode

from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from nodevet.errors import NotPermitted
from nodevet.hub.core import Hub
from nodevet.hub.page import detail_pages, listings, node_page, render, search_page, signin
from nodevet.hub.page.fleet_spreads import RankedSpreads, SpreadRanker
from nodevet.hub.page.overview import Overview
from nodevet.hub.page.search import NodeSearch
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import NODES
from nodevet.hub.server import http
from nodevet.model import one_line

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_MakePage = Callable[[Viewer, Request], Awaitable[listings.Listing]]
LARGE_FLEET = 1000  # nodes
SPREADS_WAIT = 0.2  # seconds; spreads that take longer come with a later answer


@signin.required
async def _overview(request: Request) -> Response:
    signin.authorize(request)
    return render.page("overview.html", cookie=signin.COOKIE in request.cookies)


@signin.required
async def _node(request: Request) -> Response:
    viewer, name = Viewer(*signin.authorize(request)), _name(request).strip("/")
    if not name:
        return RedirectResponse("/", 303, render.HEADERS)
    if len(meant := NodeSearch(viewer).resolve(name)) == 1 and meant != [name]:
        return RedirectResponse(f"/nodes/{quote(meant[0])}", 303, render.HEADERS)
    cursor, facts = await node_page.render_facts(viewer, name, await _spreads(request))
    values = {"name": name, "cursor": cursor, "facts": Markup(facts), "cookie": signin.COOKIE in request.cookies}
    return render.page("node.html", 200 if name in viewer.hub.view[NODES] else 404, **values)


def _authorize_changes(request: Request) -> Viewer:
    """Refuses a page that another release served, since it can't show these changes. A refused page reloads."""
    viewer = Viewer(*signin.authorize(request))
    unnamed = "0.1.0" if "referer" in request.headers else render.EDITION  # that release's page names no edition
    if request.query_params.get("edition", unnamed) != render.EDITION:
        raise NotPermitted("this page is of another release; reload it")
    return viewer


async def _fleet_changes(request: Request) -> Response:
    viewer, state = _authorize_changes(request), request.app.state
    hub, name = viewer.hub, "guest_overview" if viewer.guest else "overview"
    if not hasattr(state, name):  # a hub that nobody looks at pays nothing
        setattr(state, name, Overview(viewer))
    overview: Overview = getattr(state, name)
    after = request.query_params.get("after", "")
    # The map of a large fleet must not wait for the slow panels. They come with the next answer.
    if after or len(hub.view[NODES]) < LARGE_FLEET:
        overview.show_spreads(await _spreads(request))
        overview.refresh_slow_panels()
    return _changes_response(hub, overview.changes_after(after))


async def _node_changes(request: Request) -> Response:
    viewer, after = _authorize_changes(request), request.query_params.get("after", "")
    cursor, facts = await node_page.render_facts(viewer, _name(request), await _spreads(request), after)
    return _changes_response(viewer.hub, {"cursor": cursor, "changes": {"panels": {"facts": facts} if facts else {}}})


def _live_routes(path: str, make: _MakePage) -> list[Route]:
    """The routes of a page that has one panel, and of its changes."""

    @signin.required
    async def show(request: Request) -> Response:
        listing, query = await make(Viewer(*signin.authorize(request)), request), _listing_query(request)
        address = path.replace(":path", "").format(key=quote(query.group, safe=""))
        return render.page(
            "listing.html",
            200 if listing.found else 404,
            title=listing.title,
            search=listing.search,
            listing=Markup(listing.html),
            cursor=listing.stamp,
            news=f"/page{address}?{urlencode({'q': query.search, 'page': query.page})}",
            cookie=signin.COOKIE in request.cookies,
        )

    async def changes(request: Request) -> Response:
        listing = await make(viewer := _authorize_changes(request), request)
        panels = {} if listing.stamp == request.query_params.get("after") else {"listing": listing.html}
        return _changes_response(viewer.hub, {"cursor": listing.stamp, "changes": {"panels": panels}})

    return [Route(path, show), Route(f"/page{path}", changes)]


def _of_spreads(make: listings.MakeListing) -> _MakePage:
    async def make_page(viewer: Viewer, request: Request) -> listings.Listing:
        fleet = await _spreads(request)
        with render.showing_notes(viewer.notes):
            return make(fleet, _listing_query(request))

    return make_page


def _of_key(make: Callable[[Viewer, str], Awaitable[listings.Listing]]) -> _MakePage:
    return lambda viewer, request: make(viewer, _listing_query(request).group)


def _listing_query(request: Request) -> listings.ListingQuery:
    search, page = (one_line(request.query_params.get(key, ""), 200) for key in ("q", "page"))
    return listings.ListingQuery(one_line(request.path_params.get("key", ""), 256), search, page)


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


ROUTES = [
    Route("/", _overview),
    Route("/nodes/{name:path}", _node),
    Route("/page/news", _fleet_changes),
    Route("/page/news/{name:path}", _node_changes),
    *_live_routes("/measurements", _of_spreads(listings.list_spreads)),
    *_live_routes("/measurements/{key}", _of_spreads(listings.show_spread)),
    *_live_routes("/outliers", _of_spreads(listings.list_outliers)),
    *_live_routes("/incidents/{key:path}", _of_key(detail_pages.show_incident)),
    *_live_routes("/gpus/{key:path}", _of_key(detail_pages.show_gpu)),
    *_live_routes("/differences", _of_key(detail_pages.show_differences)),
    *search_page.ROUTES,
    Route("/page/static/{name}", _asset),
    Route("/sign-in", signin.sign_in, methods=["POST"]),
    Route("/sign-out", signin.sign_out, methods=["POST"]),
]
