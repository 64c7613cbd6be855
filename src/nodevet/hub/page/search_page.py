"""The routes of the search."""

import time
from functools import partial
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from nodevet.hub import history
from nodevet.hub.nodes import NAME
from nodevet.hub.page import render, signin
from nodevet.hub.page.search import KINDS, MAX_LISTED, MAX_TEXT, NodeSearch, SearchResult
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import NODES
from nodevet.hub.server import http


@signin.required
async def _go(request: Request) -> Response:
    """From any page: goes to the only match, or else to the overview, which tells the rest."""
    text = request.query_params.get("q", "").strip()
    address = NodeSearch(Viewer(*signin.authorize(request))).find(text).address
    return RedirectResponse(address or (f"/?q={quote(text, safe='')}" if text else "/"), 303, render.HEADERS)


async def _answer(request: Request) -> Response:
    """For the overview. It changes nothing, and is a POST only since a host list may be too long for an address."""
    viewer, data = Viewer(*signin.authorize(request)), b""
    signin.require_own_page(request)
    async for chunk in request.stream():
        if len(data := data + chunk) > 4 * MAX_TEXT:
            break
    began, nodes = time.thread_time(), viewer.hub.view[NODES]
    result = NodeSearch(viewer).find(data.decode(errors="replace"))
    listed = [(name, nodes[name].state, why) for name, why in list(result.names.items())[:MAX_LISTED]]
    took = time.thread_time() - began
    await _add_forgotten(viewer, result)
    began = time.thread_time()
    with render.showing_notes(viewer.notes):
        html = render.panel("results", result, listed, KINDS, template="details.html").strip()
    took += time.thread_time() - began
    response = http.json({"names": list(result.names), "html": html, "address": result.address, "took": took})
    response.headers.update(render.HEADERS)
    return response


async def _add_forgotten(viewer: Viewer, result: SearchResult) -> None:
    """Adds the nodes that were asked for by name, and are only in the history."""
    asked = result.unknown[:MAX_LISTED] or [result.text.lower()] * (not result.names)
    for name in filter(NAME.fullmatch, asked):
        past = await viewer.read(partial(history.read_page, nodes=[name], limit=1))
        if past and past.events and name not in result.forgotten:
            result.forgotten.append(name)


ROUTES = [Route("/search", _go), Route("/page/search", _answer, methods=["POST"])]
