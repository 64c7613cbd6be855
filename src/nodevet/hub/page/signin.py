"""Signs a browser in, with its token as a cookie. Only the page's routes, which change nothing, accept that cookie."""

import re
from collections.abc import Awaitable, Callable
from functools import wraps
from urllib.parse import parse_qs, quote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from nodevet.errors import NotPermitted
from nodevet.hub.core import Hub
from nodevet.hub.page import render
from nodevet.hub.server import http
from nodevet.hub.server.access import Unauthenticated
from nodevet.runtime.text import decode_text

COOKIE = "__Host-nodevet"
LASTS = 30 * 86400  # seconds
MAX_FORM = 4096
_TOKEN = re.compile(r"[\w.~+/=-]{1,256}", re.ASCII)
_OURS = re.compile(r"/(?!/)[\w./%+=&?~-]*", re.ASCII)  # a path on this hub
_Page = Callable[[Request], Awaitable[Response]]


def authorize(request: Request) -> tuple[Hub, bool]:
    """Returns the hub and whether the viewer is a guest, or raises `NotPermitted`."""
    (viewer := http.principal(request, request.cookies.get(COOKIE, ""))).require_reader()
    return http.hub_of(request), viewer.guest


def required(show: _Page) -> _Page:
    """Makes a page show the form to a viewer who is not signed in, and then come back."""

    @wraps(show)
    async def guarded(request: Request) -> Response:
        try:
            return await show(request)
        except NotPermitted as error:
            query = urlencode(request.query_params.multi_items())
            then = quote(request.scope["path"]) + (f"?{query}" if 0 < len(query) < MAX_FORM // 4 else "")
            return form(then, str(error) if COOKIE in request.cookies else "")

    return guarded


def form(then: str, problem: str = "", code: int = 401) -> Response:
    return render.page("signin.html", code, then=then, problem=problem)


async def sign_in(request: Request) -> Response:
    require_own_page(request)
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > MAX_FORM:
            return form("/", "that is too long for a token", 400)
    fields = {key: values[0] for key, values in parse_qs(data.decode(errors="replace")).items()}
    token = decode_text(fields.get("token", "").strip().encode(), "replace").strip()  # pasted from a file
    then = fields.get("then", "")
    then = then if _OURS.fullmatch(then) else "/"
    try:
        if not _TOKEN.fullmatch(token):
            raise Unauthenticated("that is not a token; paste the one line of your .token file")
        http.principal(request, token).require_reader()
    except NotPermitted as error:
        return form(then, str(error))
    response = RedirectResponse(then, 303, render.HEADERS)
    response.set_cookie(COOKIE, token, LASTS, secure=True, httponly=True, samesite="lax")  # so a link from a chat works
    return response


async def sign_out(request: Request) -> Response:
    require_own_page(request)
    response = RedirectResponse("/", 303, render.HEADERS)
    response.delete_cookie(COOKIE, secure=True, httponly=True)
    return response


def require_own_page(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise NotPermitted("only the hub's own page may send this")
